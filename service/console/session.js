// Tracks this tab's session. If it expires, changes role or is replaced from another tab, the page keeps its state.

import { callApi, session } from "./api.js";
import { createButton } from "./components.js";
import { h } from "./dom.js";
import { createField, createForm, createInput } from "./forms.js";

const POLL_INTERVAL_MS = 10000;
/** Set while the sign-in dialog is open. @type {{closed: Promise<void>, close(): void} | undefined} */
let signInPrompt;
let onRoleChange = () => {};

/** Returns the user of the browser's session cookie, or null. @returns {Promise<Api.SignedIn | null>} */
export async function fetchUser() {
  try {
    return await callApi("GET", "session", { anonymous: true });
  } catch (error) {
    if (error.status === 401) return null;
    throw error;
  }
}

/** @param {FormValues} json */
export const signIn = (json) => callApi("POST", "session", { json, anonymous: true });

/** Reloads the page afterwards, so that none of this user's data stays in memory. */
export async function signOut() {
  if ((await fetchUser())?.name === session.user.name) await callApi("DELETE", "session");
  location.reload();
}

/** @param {() => void} roleChangeListener */
export function watchSession(roleChangeListener) {
  onRoleChange = roleChangeListener;
  session.recover = recoverSession;
  const pollSession = () => session.user && !document.hidden && recoverSession().catch(() => {});
  setInterval(pollSession, POLL_INTERVAL_MS);
  addEventListener("focus", pollSession);
}

async function recoverSession() {
  const previousUser = session.user;
  const user = await fetchUser();
  if (session.user === previousUser) {
    if (user?.name === previousUser.name) resumeSession(user);
    else signInPrompt ??= promptForSignIn(user);
  }
  await signInPrompt?.closed;
}

/** @param {Api.SignedIn} user */
function resumeSession(user) {
  const roleChanged = user.role !== session.user.role;
  session.user = user;
  signInPrompt?.close();
  signInPrompt = undefined;
  if (roleChanged) onRoleChange();
}

/** @param {Api.SignedIn | null} otherUser */
function promptForSignIn(otherUser) {
  const reason = otherUser ? `${otherUser.name} has signed in in another tab.` : "Your sign-in has ended.";
  function switchAccount() {
    history.replaceState(null, "", "#/surveys");
    location.reload();
  }
  const password = { type: "password", required: true, autofocus: true, autocomplete: "current-password" };
  const form = createForm(
    "Sign in",
    (values) => signIn(values).then(resumeSession),
    h("h2", "Sign in again"),
    h("p.notice", `${reason} Sign in, and this page goes on as you left it.`),
    createField("Name", createInput("name", { value: session.user.name, readonly: true, autocomplete: "username" })),
    createField("Password", createInput("password", password)),
  );
  const switchLabel = otherUser ? `Go on as ${otherUser.name} instead` : "Use another account";
  const switchButton = createButton(switchLabel, switchAccount, { class: "link" });
  const dialog = h("dialog.opaque", { "aria-label": "Sign in again" }, form, h("p", switchButton));
  dialog.onclose = () => dialog.isConnected && dialog.showModal();
  document.body.append(dialog);
  dialog.showModal();
  const { promise: closed, resolve } = Promise.withResolvers();
  function close() {
    dialog.close();
    dialog.remove();
    resolve(undefined);
  }
  return { closed, close };
}
