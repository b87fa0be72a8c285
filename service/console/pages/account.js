// The Account page: the user's own password and API keys.

import { callApi, getJson, postJson, session } from "../api.js";
import { createButton, createCard, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { createField, createForm, createInput, createNumberInput, createSelect } from "../forms.js";
import { signOut } from "../session.js";
import { startPolling } from "../tasks.js";
import { createKeyTable, SCOPE_LABELS } from "./keys.js";
import { createNewPasswordFields } from "./sign-in.js";

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderAccount(root, context) {
  const [keyList, secretNotice] = [h("div"), h("div", { role: "status" })];
  /** The key that was just created, with its secret. @type {Api.IssuedKey | undefined} */
  let issuedKey;

  /** @param {Api.Keys} data */
  function renderData({ keys }) {
    setChildren(keyList, [createKeyTable(keys, () => refresh())]);
    const isValid = keys.some(({ id, expired }) => id === issuedKey?.id && !expired);
    const instruction = "Copy this key now. It will not be shown again: ";
    setChildren(secretNotice, isValid && h("p.notice.success", instruction, h("code", issuedKey.key)));
  }
  const refresh = await startPolling(context, async () => ({ ...(await getJson("keys")), issuedKey }), renderData);

  /** @param {FormValues} values @param {HTMLFormElement} form */
  async function createKey({ scopes, ...values }, form) {
    issuedKey = await postJson("keys", { ...values, scopes: scopes && [scopes] });
    form.reset();
    await refresh();
  }

  /** @param {FormValues} json @param {HTMLFormElement} form */
  async function changePassword(json, form) {
    await callApi("PUT", "session/password", { json });
    form.reset();
    showToast("Your password is changed, and your other sign-ins have ended.");
  }

  const currentInput = createInput("current", { type: "password", required: true, autocomplete: "current-password" });
  const passwordFields = [
    createField("Current password", currentInput),
    createNewPasswordFields("New password", "new"),
  ];
  const keyFields = h(
    "div.fields",
    createField("What it is for", createInput("name", { required: true, maxlength: 100, autocomplete: "off" })),
    createField(
      "It may use",
      createSelect("scopes", [["", "Everything that you may"], ...Object.entries(SCOPE_LABELS)]),
    ),
    createField(
      "Days until it expires",
      createNumberInput("expires_in_days", { min: 1, max: 3650, placeholder: "never" }),
    ),
  );
  const { name, role } = session.user;
  const identity = h("small", `Signed in as ${name}${role === "admin" ? ", an administrator" : ""}`);
  const keyHelp = h(
    "p.muted",
    "A key lets a program use the ",
    h("a", { href: "docs" }, "HTTP API"),
    " with your rights.",
  );
  setChildren(
    root,
    h("div.row.spread", h("div", h("h1", "Account"), identity), createButton("Sign out", signOut)),
    createCard("Password", createForm("Change password", changePassword, h("div.fields", passwordFields))),
    createCard("API keys", keyHelp, createForm("Create key", createKey, keyFields), secretNotice, keyList),
  );
}
