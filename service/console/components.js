// Display components: cards, notices, tables, buttons and the toast.

import { h, setChildren } from "./dom.js";
import { substituteLabels } from "./labels.js";

const TOAST_DURATION_MS = { success: 5000, error: 12000 };
let toastTimer = 0;

/** @param {string} title @param {Child[]} children */
export const createCard = (title, ...children) => h("section.card", h("h2", title), children);
/** @param {string} message */
export const createAlert = (message) => h("p.notice.error", { role: "alert" }, substituteLabels(message));
/** @param {Child} text @param {Child} note */
export const createAnnotated = (text, note) => h("div", text, note && h("small", note));

/** A definition list of [term, value] pairs. Pairs without a value are omitted. @param {Child[][]} pairs */
export function createFactList(pairs) {
  const items = pairs.map(([term, value]) => value && [h("dt", term), h("dd", value)]);
  return h("dl.facts", items);
}

/** @param {string[]} messages */
export function createMessageList(messages) {
  const items = messages.map((message) => h("li", substituteLabels(message)));
  return h("ul", items);
}

/** @param {string} title @param {string[]} warnings @param {Child} [footer] */
export function createWarnings(title, warnings, footer) {
  return warnings.length > 0 && h("div.notice", h("strong", title), createMessageList(warnings), footer);
}

/** @param {string} colour */
export function createSwatch(colour) {
  const swatch = h("span.swatch");
  swatch.style.background = colour;
  return swatch;
}

/** @param {string} iso @param {"short" | "medium"} timeStyle */
export function createTime(iso, timeStyle = "short") {
  const text = iso && new Date(iso).toLocaleString(undefined, { dateStyle: "medium", timeStyle });
  return text && h("time", { datetime: iso }, text);
}

/**
 * With `list`, rows become blocks on a narrow screen; other tables scroll. `empty` replaces an empty table.
 * @type {<Row>(label: string, columns: Column<Row>[], rows: Row[], options?: {list?: boolean, empty?: string}) => Node}
 */
export function createTable(label, columns, rows, { list = false, empty } = {}) {
  if (!rows.length && empty) return h("p.muted", empty);
  const visibleColumns = columns.filter((column) => Array.isArray(column));
  /** @param {HTMLElement} cell */
  function allowWrapping(cell) {
    cell.classList.toggle("long", /\S{20}/.test(cell.textContent));
    return cell;
  }
  const headerCells = visibleColumns.map(([heading, , className]) =>
    allowWrapping(h("th", { scope: "col", class: className }, heading || h("span.visually-hidden", "Actions"))),
  );
  const bodyRows = rows.map((row) => {
    const cells = visibleColumns.map(([heading, renderCell, className]) =>
      allowWrapping(h("td", { "data-heading": heading, class: className }, [renderCell(row)])),
    );
    return h("tr", cells);
  });
  const table = h("table", { "aria-label": label }, h("thead", h("tr", headerCells)), h("tbody", bodyRows));
  return h(list ? "div.scroll.list" : "div.scroll", { tabindex: 0, role: "group", "aria-label": label }, table);
}

/** @param {string} message @param {"success" | "error"} kind */
export function showToast(message, kind = "success") {
  const toast = setChildren(document.querySelector("#toast"), h(`p.notice.${kind}`, substituteLabels(message)));
  clearTimeout(toastTimer);
  toastTimer = window.setTimeout(() => setChildren(toast), TOAST_DURATION_MS[kind]);
}

/**
 * Shows an error from `action` as a toast. Unless `repeatable`, ignores double clicks and clicks while `action` runs.
 * @param {Child} content @param {() => unknown} action @param {Attributes} attributes
 */
export function createButton(content, action, { repeatable = false, ...attributes } = {}) {
  let running = false;
  /** @param {MouseEvent} event */
  async function onclick(event) {
    if (!repeatable && (running || event.detail > 1)) return;
    running = true;
    try {
      await action();
    } catch (error) {
      showToast(error.message, "error");
    }
    running = false;
  }
  return h("button", { type: "button", onclick, ...attributes }, content);
}
