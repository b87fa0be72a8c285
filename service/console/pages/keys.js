// A table of API keys: the user's own, or everyone's.

import { callApi } from "../api.js";
import { createButton, createTable, createTime } from "../components.js";
import { h } from "../dom.js";
import { openDialog } from "../forms.js";

export const SCOPE_LABELS = { detect: "Detection", jobs: "Jobs", read: "Reading" };

/** @param {Api.Key[]} keys @param {() => unknown} refresh */
export function createKeyTable(keys, refresh, showOwner = false) {
  /** @param {Api.Key} key */
  function createRevokeButton({ id, name }) {
    const revokeKey = () => callApi("DELETE", `keys/${id}`).then(refresh);
    const note = h("p", "Programs that use it stop working within seconds.");
    const confirmRevocation = () => openDialog(`Revoke “${name}”?`, "Yes, revoke it", revokeKey, note);
    return createButton("Revoke", confirmRevocation, { class: "danger", "aria-label": `Revoke ${name}` });
  }
  /** @type {Column<Api.Key>[]} */
  const columns = [
    ["Key", (key) => key.name],
    showOwner && ["Owner", (key) => key.owner],
    ["May use", (key) => key.scopes?.map((scope) => SCOPE_LABELS[scope]).join(", ") ?? "Everything"],
    ["Ends in", (key) => h("code", key.ending)],
    ["Created", (key) => createTime(key.created_at)],
    [
      "Expires",
      (key) => h("div", createTime(key.expires_at) || "never", " ", key.expired && h("span.badge.failed", "Expired")),
    ],
    ["", (key) => h("div.row", createRevokeButton(key))],
  ];
  return createTable("API keys", columns, keys, { list: true, empty: "There are no keys." });
}
