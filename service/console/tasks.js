// Components that all background tasks share (surveys, datasets, runs, evaluations): polling, state and deletion.

import { callApi, postJson } from "./api.js";
import { createButton, createTime, showToast } from "./components.js";
import { h } from "./dom.js";
import { formatPercent } from "./format.js";
import { openDialog } from "./forms.js";
import { substituteLabels } from "./labels.js";
import { addReturnListener } from "./route.js";

const STATE_LABELS = { queued: "Waiting", running: "Running", done: "Done", failed: "Failed", cancelled: "Cancelled" };
/** @type {Record<string, string>} */
const DELETION_NOTES = {
  jobs: "So are its corrections and checked patches. Download what you need first.",
  datasets: "The scores on it stay under Models, but no other version can be scored beside them.",
  runs: "The version that it made is kept.",
};
const POLL_FAST_MS = 1000;
const POLL_SLOW_MS = 10000;

/** @param {Task} task */
export const isUnfinished = (task) => task.state === "queued" || task.state === "running";

/**
 * Polls `load` until the page is left, and calls `render` whenever the data have changed. `render` returns true to
 * poll faster, or null to stop. A 404 replaces the page with an error. Returns a function that polls at once.
 * @type {<Data>(context: PageContext, load: () => Promise<Data>, render: (data: Data) => boolean | null | void) =>
 *   Promise<() => Promise<void>>}
 */
export async function startPolling({ signal, showError }, load, render) {
  let [timer, requestCount, intervalMs, renderedJson, lastError] = [0, 0, POLL_SLOW_MS, "", ""];
  async function refresh() {
    const requestNumber = ++requestCount;
    const isSuperseded = () => requestNumber !== requestCount || signal.aborted;
    clearTimeout(timer);
    try {
      const data = await load();
      if (isSuperseded()) return;
      if (renderedJson !== JSON.stringify(data)) {
        const isBusy = render(data);
        intervalMs = isBusy === null ? 0 : isBusy ? POLL_FAST_MS : POLL_SLOW_MS;
      }
      [renderedJson, lastError] = [JSON.stringify(data), ""];
    } catch (error) {
      if (!renderedJson) throw error;
      if (isSuperseded()) return;
      if (error.status === 404) return showError(new Error("This has been deleted."));
      if (error.message !== lastError) showToast(`This page may be out of date. ${error.message}`, "error");
      lastError = error.message;
    }
    if (intervalMs) timer = window.setTimeout(refresh, intervalMs);
  }
  signal.addEventListener("abort", () => clearTimeout(timer));
  addReturnListener(() => renderedJson && intervalMs && refresh(), signal);
  await refresh();
  return refresh;
}

/** @param {Task} task */
export function createStateBadge({ state, progress, error }) {
  const percentage = state === "running" && progress > 0 && ` ${formatPercent(progress)}`;
  const badge = h(`span.badge.${state}`, STATE_LABELS[state], percentage);
  return h("div", badge, error && h("small.reason", substituteLabels(error)));
}

/** @param {Task} task */
export function createProgressBar(task) {
  return isUnfinished(task) && h("progress", { "aria-label": "Progress", value: task.progress || null });
}

/**
 * A Cancel button for an unfinished task, and otherwise a Delete button.
 * @param {string} collection @param {Task} task @param {(deleted: boolean) => unknown} onDone
 */
export function createEndButton(collection, task, onDone) {
  const deletes = !isUnfinished(task);
  const verb = deletes ? "Delete" : "Cancel";
  const consequence = deletes
    ? ["Its files are removed for good. ", DELETION_NOTES[collection]]
    : "The work done so far is lost.";
  async function endTask() {
    await (deletes ? callApi("DELETE", `${collection}/${task.id}`) : postJson(`${collection}/${task.id}/cancel`));
    await onDone(deletes);
  }
  const confirmEnd = () =>
    openDialog(`${verb} “${task.name}”?`, `Yes, ${verb.toLowerCase()} it`, endTask, h("p", consequence));
  return createButton(verb, confirmEnd, { class: "danger", "aria-label": `${verb} ${task.name}` });
}

/** @param {string} title @param {Task} task @param {Node} listLink @param {Child} button */
export function createTaskHeader(title, task, listLink, button) {
  const details = h("small", listLink, " · ", createTime(task.created_at), ` · ${task.owner}`);
  return h("div.row.spread", h("div", h("h1", title), details), button);
}

/** @param {number} workerCount @param {string} ability */
export function createWorkerNotice(workerCount, ability) {
  const message = `No worker that can ${ability} is running, so this work will wait until one is.`;
  return workerCount === 0 && h("p.notice", message);
}
