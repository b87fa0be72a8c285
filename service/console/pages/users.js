// The Users page: everyone's accounts and API keys.

import { callApi, getJson, postJson, session } from "../api.js";
import { createButton, createCard, createTable, createTime, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { createField, createForm, createInput, createSelect, openDialog } from "../forms.js";
import { startPolling } from "../tasks.js";
import { createKeyTable } from "./keys.js";
import { createNewPasswordFields, createUserNameField } from "./sign-in.js";

const ROLE_LABELS = { user: "User", admin: "Administrator" };
const ROLE_RIGHTS = {
  user: "They will see only their own surveys.",
  admin: "They will see everyone's surveys, and manage models and accounts.",
};

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderUsers(root, context) {
  const [accountList, keyList] = [h("div"), h("div")];

  /** @param {Api.Account} user */
  function createActions(user) {
    /** @param {Api.AccountChange} json */
    async function updateAccount(json) {
      await callApi("PATCH", `users/${user.id}`, { json });
      if (user.name === session.user.name && !json.password) return location.reload(); // this tab's rights changed
      showToast(`The account ${user.name} is changed.`);
      await refresh();
    }
    const role = user.role === "admin" ? "user" : "admin";
    const disableNote = h("p", "They are signed out and their keys stop working. Their surveys are kept.");
    const confirmRole = () =>
      openDialog(`Change the role of ${user.name}?`, "Yes", () => updateAccount({ role }), h("p", ROLE_RIGHTS[role]));
    const confirmDisable = () =>
      openDialog(`Disable ${user.name}?`, "Yes", () => updateAccount({ disabled: true }), disableNote);
    const promptForPassword = () =>
      openDialog(
        `Set a password for ${user.name}`,
        "Set password",
        updateAccount,
        createNewPasswordFields("New password"),
      );
    const promptForGrants = () => openGrantsDialog(user, refresh);
    return h(
      "div.row",
      createButton(`Make ${ROLE_LABELS[role].toLowerCase()}`, confirmRole),
      createButton("Set password", promptForPassword),
      createButton("Grant URLs", promptForGrants),
      user.disabled
        ? createButton("Enable", () => updateAccount({ disabled: false }))
        : createButton("Disable", confirmDisable, { class: "danger" }),
    );
  }

  /** @param {[Api.Accounts, Api.Keys]} data */
  function renderData([{ users }, { keys }]) {
    /** @type {Column<Api.Account>[]} */
    const columns = [
      ["Name", (user) => h("div", user.name, " ", user.disabled && h("span.badge.failed", "Disabled"))],
      ["Role", (user) => ROLE_LABELS[user.role]],
      ["Created", (user) => createTime(user.created_at)],
      ["", createActions],
    ];
    setChildren(accountList, createTable("Accounts", columns, users, { list: true }));
    setChildren(keyList, [createKeyTable(keys, () => refresh(), true)]);
  }

  /** @param {FormValues} values @param {HTMLFormElement} form */
  async function createUser(values, form) {
    const { name } = await postJson("users", values);
    form.reset();
    showToast(`${name} can now sign in.`);
    await refresh();
  }

  const loadData = () => Promise.all([getJson("users"), getJson("keys", { everyone: true })]);
  const refresh = await startPolling(context, loadData, renderData);
  const roleField = createField("Role", createSelect("role", Object.entries(ROLE_LABELS)));
  const fields = h("div.fields", createUserNameField("off"), createNewPasswordFields("First password"), roleField);
  setChildren(
    root,
    h("h1", "Users"),
    createCard("Add a user", createForm("Add user", createUser, fields)),
    createCard("Accounts", accountList),
    createCard("Everyone's API keys", keyList),
  );
}

/** @param {Api.Account} user @param {() => unknown} refresh */
function openGrantsDialog({ id, name, grants }, refresh) {
  /** @param {"read" | "write"} access @param {string} label @param {string} example */
  function createPrefixField(access, label, example) {
    const input = createInput(access, { value: grants[access].join(", "), autocomplete: "off" });
    return createField(label, input, `Prefixes such as ${example}, separated by commas.`);
  }
  /** Splits only before a scheme, because a prefix can contain a comma. */
  const splitPrefixes = (text = "") => text.split(/[\s,]+(?=\w+:\/\/|$)/).filter(Boolean);
  /** @param {FormValues} values */
  async function saveGrants({ read, write }) {
    await callApi("PUT", `users/${id}/grants`, { json: { read: splitPrefixes(read), write: splitPrefixes(write) } });
    await refresh();
  }
  openDialog(
    `URLs that the jobs of ${name} may use`,
    "Save grants",
    saveGrants,
    createPrefixField("read", "May read imagery under", "s3://imagery/2026/ or https://tiles.example.org/"),
    createPrefixField("write", "May write results under", "s3://warehouse/trees/"),
  );
}
