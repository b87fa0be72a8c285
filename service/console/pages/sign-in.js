// The page for a visitor without a session: it creates the first administrator, or signs in.

import { getJson, postJson } from "../api.js";
import { h, setChildren } from "../dom.js";
import { createField, createForm, createInput } from "../forms.js";
import { signIn } from "../session.js";

/** @typedef {(user: Api.SignedIn) => void} SignInListener */

/** Two fields, of which only the first is submitted. The form is invalid while they differ. @param {string} label */
export function createNewPasswordFields(label, name = "password") {
  const attributes = { type: "password", required: true, autocomplete: "new-password" };
  const password = createInput(name, { ...attributes, minlength: 10, maxlength: 256 });
  const confirmation = h("input", attributes);
  password.oninput = confirmation.oninput = () =>
    confirmation.setCustomValidity(confirmation.value === password.value ? "" : "The two passwords differ.");
  return [createField(label, password, "At least 10 characters."), createField(`${label} again`, confirmation)];
}

export function createUserNameField(autocomplete = "username") {
  const input = createInput("name", { required: true, maxlength: 64, autocomplete, autocapitalize: "none" });
  input.pattern = "\\s*[\\p{L}\\p{N}_][\\p{L}\\p{M}\\p{N}_ .@+'\\-]*";
  input.title = "Letters, digits, spaces and . @ + ' - _";
  return createField("Name", input);
}

/** @param {HTMLElement} root @param {string | undefined} setupCode @param {SignInListener} onSignIn */
export async function renderSignIn(root, setupCode, onSignIn) {
  const { needed } = await getJson("setup");
  setChildren(
    root,
    h("section.card.sign-in", needed ? createSetupForm(setupCode, onSignIn) : createSignInForm(onSignIn)),
  );
}

/** @param {SignInListener} onSignIn */
function createSignInForm(onSignIn) {
  const password = createInput("password", { type: "password", required: true, autocomplete: "current-password" });
  const fields = [createUserNameField(), createField("Password", password)];
  return [
    h("h1", "Sign in"),
    createForm("Sign in", (values) => signIn(values).then(onSignIn), fields),
    h("small", "Lost your password? An administrator can set a new one."),
  ];
}

/** @param {string | undefined} code @param {SignInListener} onSignIn */
function createSetupForm(code, onSignIn) {
  /** @param {FormValues} values */
  async function createAdministrator(values) {
    const user = await postJson("setup", { code, ...values });
    history.replaceState(null, "", "#/surveys");
    onSignIn(user);
  }
  const hint = "The last part of the link that the service printed as it started, or else its CROWNCOUNT_ADMIN_KEY.";
  const codeField =
    !code && createField("Set-up code", createInput("code", { required: true, autocomplete: "off" }), hint);
  const fields = [codeField, createUserNameField(), createNewPasswordFields("Password")];
  return [
    h("h1", "Welcome to crowncount"),
    h("p", "Create the first administrator. From then on, everyone needs an account or a key to count trees here."),
    createForm("Create administrator", createAdministrator, fields),
  ];
}
