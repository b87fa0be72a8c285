// The Surveys page: the form for a new survey, and the list of earlier ones.

import { getJson, session } from "../api.js";
import { createAnnotated, createButton, createCard, createTable, createTime } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatBytes, formatCount, formatNumber, formatRange } from "../format.js";
import { createCheckbox } from "../forms.js";
import { createEndButton, createStateBadge, createWorkerNotice, isUnfinished, startPolling } from "../tasks.js";
import { isUploading } from "../transfers.js";
import { deleteUpload } from "./tus.js";
import { createSurveyForm } from "./upload.js";

const PAGE_SIZE = 25;

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderSurveys(root, context) {
  const { query } = context;
  const adaptedJob = query.model_of && (await getJson(`jobs/${encodeURIComponent(query.model_of)}`));
  const { form, setModels } = createSurveyForm(adaptedJob, context.signal);
  const list = h("div.stack");
  let page = Math.max(parseInt(query.page, 10) || 1, 1);
  let everyone = Boolean(query.everyone);

  /**
   * If `page` has no rows left, loads the last page that has.
   * @returns {Promise<[Api.Jobs, Api.Capacity, Api.ResumableUploads, Api.ServedModels, ...unknown[]]>}
   */
  async function loadData() {
    everyone &&= session.user.role === "admin";
    const jobPage = await getJson("jobs", { everyone, offset: (page - 1) * PAGE_SIZE, limit: PAGE_SIZE });
    if (!jobPage.jobs.length && page > 1) {
      page--;
      return loadData();
    }
    context.updateQuery({ page: page > 1 && page, everyone });
    return [jobPage, await getJson("capacity"), await getJson("uploads"), await getJson("models"), page, everyone];
  }

  /** @param {number} newPage */
  function openPage(newPage, showEveryone = everyone) {
    [page, everyone] = [newPage, showEveryone];
    return refresh();
  }

  /** @param {Awaited<ReturnType<typeof loadData>>} data */
  function renderData([{ jobs, more }, capacity, { uploads }, { models }]) {
    setModels(models);
    /** @type {Column<Api.Job>[]} */
    const columns = [
      ["Survey", createNameCell],
      everyone && ["Owner", (job) => job.owner],
      ["Started", (job) => createTime(job.created_at)],
      ["Model", (job) => `${job.model.name}@${job.model.version}`],
      ["State", createStateBadge],
      ["Trees", createCountCell, "number"],
      ["", (job) => h("div.row", [createEndButton("jobs", job, () => refresh())])],
    ];
    const pageButtons = [
      page > 1 && createButton("Newer", () => openPage(page - 1)),
      more && createButton("Older", () => openPage(page + 1)),
    ];
    const usage = `Your surveys take ${formatBytes(capacity.bytes)} of ${formatBytes(capacity.quota_bytes)}.`;
    setChildren(
      list,
      jobs.some(isUnfinished) && createWorkerNotice(capacity.job_workers, "count trees"),
      !isUploading() && uploads.length > 0 && createUnusedUploadsNotice(uploads, () => refresh()),
      createTable("Surveys", columns, jobs, { list: true, empty: "Your surveys will be listed here." }),
      h("div.row.spread", h("small", usage), h("div.row", pageButtons)),
    );
    return jobs.some(isUnfinished);
  }

  const refresh = await startPolling(context, loadData, renderData);
  const ownerFilter =
    session.user.role === "admin" && createCheckbox("Show everyone's", (checked) => openPage(1, checked), everyone);
  setChildren(
    root,
    h("h1", "Surveys"),
    createCard("New survey", form),
    h("section.card", h("div.row.spread", h("h2", "Earlier surveys"), ownerFilter), list),
  );
}

/** @param {Api.Job} job */
function createNameCell({ id, name, images }) {
  return createAnnotated(h("a", { href: `#/surveys/${id}` }, name), images > 1 && formatCount(images, "image"));
}

/** @param {Api.Job} job */
function createCountCell({ state, count, estimate, plausible_range: range, failures, warnings }) {
  if (state !== "done") return null;
  const badges = [
    count !== null && !estimate && "unchecked",
    failures > 0 && `${formatNumber(failures)} failed`,
    warnings.length > 0 && formatCount(warnings.length, "warning"),
  ].map((text) => text && [" ", h("span.badge.warning", text)]);
  const total = count === null ? "per image" : formatNumber(estimate?.count ?? count);
  const limits = estimate ? formatRange(estimate) : range && `plausibly ${formatRange(range)}`;
  return h("div", total, limits && h("small", limits), h("div", badges));
}

/**
 * Unused uploads count against the quota until they expire.
 * @param {Api.ResumableUploads["uploads"]} uploads @param {() => unknown} refresh
 */
function createUnusedUploadsNotice(uploads, refresh) {
  const subject = uploads.length > 1 ? formatCount(uploads.length, "file") : uploads[0].name;
  const received = formatBytes(uploads.reduce((sum, upload) => sum + upload.received_bytes, 0));
  const total = formatBytes(uploads.reduce((sum, upload) => sum + upload.bytes, 0));
  async function deleteAll() {
    for (const { id } of uploads) await deleteUpload(id);
    await refresh();
  }
  const message = `Uploaded, but not counted: ${subject}, ${received} of ${total}. Choose the same again to go on.`;
  return h("div.row.spread.notice", h("span", message), createButton("Discard", deleteAll));
}
