// The Logs page: it filters and exports the three logs.

import { getJson } from "../api.js";
import { createAnnotated, createButton, createTable, createTime } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatNumber, formatSignificant } from "../format.js";
import {
  createField,
  createForm,
  createInput,
  createSelect,
  getFormValues,
  setOptions,
  validateForm,
} from "../forms.js";
import { downloadFile } from "../transfers.js";

/** @typedef {Column<Record<string, any>>[]} LogColumns */

/** @type {LogColumns} */
const COMMON_COLUMNS = [
  ["Time", (entry) => createTime(entry.time, "medium")],
  ["User", (entry) => entry.user || "nobody"],
];
/** @type {LogColumns} */
const EVENT_COLUMNS = [
  ...COMMON_COLUMNS,
  ["Action", (entry) => entry.action],
  ["Subject", (entry) => createSubjectCell(entry.subject)],
  ["Detail", (entry) => entry.detail],
];
/** @type {LogColumns} */
const INFERENCE_COLUMNS = [
  ...COMMON_COLUMNS,
  ["Model", (entry) => entry.model],
  ["Status", ({ status }) => h(`span.badge.${status < 400 ? "done" : "failed"}`, status)],
  ["Trees", (entry) => formatNumber(entry.trees), "number"],
  ["ms", (entry) => formatNumber(entry.ms), "number"],
  ["Detail", (entry) => entry.detail],
  ["Request or job", (entry) => entry.request_id],
];
/** @type {Record<string, {title: string, columns: LogColumns}>} */
const LOGS = {
  actions: { title: "User actions", columns: [...EVENT_COLUMNS, ["Address", (entry) => entry.address]] },
  training: { title: "Training events", columns: EVENT_COLUMNS },
  inferences: { title: "Detections", columns: INFERENCE_COLUMNS },
};

/** Shows a task's id under its name. @param {string} subject */
function createSubjectCell(subject) {
  const [, name = subject, id] = subject.match(/^(.*) \(([0-9a-f]{32})\)$/s) ?? [];
  return createAnnotated(name, id);
}

/** Returns local midnight, `offsetDays` after `date`, in UTC. @param {string | undefined} date */
function toMidnight(date, offsetDays = 0) {
  if (!date) return undefined;
  const midnight = new Date(`${date}T00:00`);
  midnight.setDate(midnight.getDate() + offsetDays);
  return midnight.toISOString();
}

/** The `until` date is inclusive in the form, and exclusive in the API. @param {FormValues} filters */
export function toLogQuery({ since, until, ...rest }) {
  return { ...rest, since: toMidnight(since), until: toMidnight(until, 1) };
}

/**
 * Lists each action, preceded by an option for all the actions with its prefix, unless that is an action.
 * @param {string[]} actions
 */
export function listActionOptions(actions) {
  const options = [["", "Any"]];
  for (const [prefix, group] of Map.groupBy(new Set(actions), (action) => action.split(".")[0])) {
    if (group.length > 1 && !group.includes(prefix)) options.push([prefix, `${prefix}: all`]);
    options.push(...group.map((action) => [action, action]));
  }
  return options;
}

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderLogs(root, { id, query, updateQuery }) {
  const log = Object.hasOwn(LOGS, id) ? id : "actions";
  const results = h("section.card");
  const actionSelect = createSelect("action", query.action ? [[query.action, query.action]] : []);
  const statusInput = createInput("status", { type: "number", min: 100, max: 599, placeholder: "200" });
  const controls = {
    User: createInput("user", { maxlength: 100, autocapitalize: "none" }),
    ...(log === "inferences" ? { Status: statusInput } : { Action: actionSelect }),
    Containing: createInput("text", { maxlength: 100 }),
    From: createInput("since", { type: "date" }),
    To: createInput("until", { type: "date" }),
  };
  for (const control of Object.values(controls)) control.value = query[control.name] ?? "";
  const fields = Object.entries(controls).map(([label, control]) => createField(label, control));
  const filterForm = createForm("Filter", (filters) => loadPage(filters), h("div.fields", fields));

  /**
   * `cursors` holds the start of each page after the first, up to this one.
   * @param {FormValues} filters @param {unknown[]} cursors
   */
  async function loadPage(filters, cursors = []) {
    /** @type {Api.LogPage} */
    const page = await getJson(`logs/${log}`, { ...toLogQuery(filters), before: cursors.at(-1), limit: 50 });
    for (const { name } of Object.values(controls)) updateQuery({ [name]: filters[name] });
    updateQuery({ pages: cursors.join() });
    setOptions(actionSelect, listActionOptions([...page.actions, filters.action].filter(Boolean)));
    const note = `Entries are kept for up to ${formatSignificant(page.kept_days)} days. The export holds all that match.`;
    const pageButtons = [
      cursors.length > 0 && createButton("Newer", () => loadPage(filters, cursors.slice(0, -1))),
      page.next && createButton("Older", () => loadPage(filters, [...cursors, page.next])),
    ];
    const { title, columns } = LOGS[log];
    setChildren(
      results,
      h("div.row.spread", h("small", note), createButton("Export as CSV", exportLog)),
      h("div.entries", createTable(title, columns, page.entries, { list: true, empty: "No entry matches." })),
      h("div.row", pageButtons),
    );
  }

  /** Applies the typed filters first, so that the file matches the page. */
  async function exportLog() {
    if (!validateForm(filterForm)) return;
    const filters = getFormValues(filterForm);
    await loadPage(filters);
    await downloadFile(`logs/${log}`, { ...toLogQuery(filters), format: "csv" });
  }

  const tabs = Object.entries(LOGS).map(([name, { title }]) =>
    h("a.button", { href: `#/logs/${name}`, "aria-current": name === log && "page" }, title),
  );
  await loadPage(getFormValues(filterForm), query.pages?.split(","));
  setChildren(root, h("h1", "Logs"), h("div.row.tabs", tabs), h("section.card.filters", filterForm), results);
}
