// The page that compares a survey with an earlier one, and on which a person confirms or rejects each loss.

import { callApi, getJson, postJson } from "../api.js";
import { createButton, createCard, createFactList, createTable, createWarnings, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatNumber } from "../format.js";
import { createField, createSelect, openDialog } from "../forms.js";
import { addKeyHint } from "../review/editor.js";
import { buildLink } from "../route.js";
import { createDownloadLink } from "../transfers.js";
import { openReportDialog } from "./report.js";

const STATUS_LABELS = { matched: "Matched", lost: "Lost", new: "New", uncertain: "Uncertain" };
const VIEW_CROWNS = 3.5; // the side of each picture, in crown widths
const DEFAULT_CROWN_M = 3;
const PICTURE_PX = 480;

/** Asks which earlier survey to compare with. @param {Api.Job} job */
export async function openComparisonDialog(job) {
  /** @type {Api.Jobs} */
  const { jobs } = await getJson("jobs", { state: "done", limit: 100 });
  const options = jobs
    .filter((other) => other.id !== job.id && other.count !== null)
    .map((other) => [other.id, `${other.name} (${other.created_at.slice(0, 10)})`]);
  if (!options.length) throw new Error("There is no other finished survey. Survey the earlier flight first.");
  /** @param {FormValues} values */
  const openComparison = async ({ before }) =>
    location.assign(buildLink(`surveys/${job.id}`, { view: "compare", before }));
  const field = createField("Earlier survey", createSelect("before", options), "It must be of the same site.");
  openDialog("Compare with an earlier survey", "Compare", openComparison, field);
}

/** @param {HTMLElement} root @param {Api.Job} job @param {PageContext} context */
export async function renderComparison(root, job, context) {
  const before = context.query.before;
  const path = `jobs/${job.id}/comparison`;
  setChildren(root, h("p.muted", { role: "status" }, "Comparing the surveys…"));
  /** @type {Api.Summary[]} */
  const summaries = await Promise.all([before, job.id].map((id) => getJson(`jobs/${encodeURIComponent(id)}/summary`)));
  /** @type {Api.Job} */
  const earlierJob = await getJson(`jobs/${encodeURIComponent(before)}`);
  let { revision } = summaries[1];
  const [figures, review] = [h("div.stack"), h("div.stack")];
  /** The trees that are still to be decided. The first is shown. @type {Api.ComparedTree[]} */
  let pending = [];
  let isBusy = true;

  async function loadComparison() {
    /** @type {Api.SurveyComparison} */
    const comparison = await getJson(path, { before });
    setChildren(figures, createFigures(comparison), createDownloads(job, before, comparison));
    const undecided = comparison.trees.filter((tree) => tree.before_id && !tree.after_id && tree.evidence !== "user");
    return ["lost", "uncertain"].flatMap((status) => undecided.filter((tree) => tree.status === status));
  }

  /** A tree is not decided until both pictures are shown. */
  async function renderTree() {
    const [tree] = pending;
    if (!tree) return setChildren(review, h("p", "No loss is left to review."));
    const pictures = await Promise.all([
      createPicture(earlierJob, summaries[0].result, tree, [tree.before_x, tree.before_y], "Earlier"),
      createPicture(job, summaries[1].result, tree, [tree.after_x, tree.after_y], "Later"),
    ]);
    setChildren(
      review,
      h("h3", `Tree ${tree.id}: ${STATUS_LABELS[tree.status]}`, h("small", `${formatNumber(pending.length)} left`)),
      h("div.pair", pictures),
      h(
        "div.row",
        createButton(addKeyHint("It is lost", "L"), shortcuts.l, { class: "primary" }),
        createButton(addKeyHint("It is still there", "T"), shortcuts.t),
        createButton(addKeyHint("Skip", "S"), shortcuts.s),
      ),
    );
  }

  /** @param {object} edit @returns {Promise<number>} the tree's id */
  async function saveEdit(edit) {
    /** @type {Api.Edited} */
    const edited = await postJson(`jobs/${job.id}/images/0/edits`, { revision, edits: [edit] });
    ({ revision } = edited);
    return edited.ids[0];
  }

  /** A decision is a correction of the later survey: the tree is added, and removed again if it is lost.
   * @param {"lost" | "present" | "skip"} decision */
  async function decideTree(decision) {
    if (isBusy || !pending.length) return;
    isBusy = true;
    try {
      const [{ after_x: x, after_y: y, species }] = pending;
      const id = decision !== "skip" && (await saveEdit({ op: "add", x, y, species }));
      if (decision === "lost") await saveEdit({ op: "remove", id });
      pending.shift();
      if (!pending.length) await loadComparison();
      await renderTree();
    } catch (error) {
      showToast(error.message, "error");
    }
    isBusy = false;
  }

  /** @type {Record<string, () => Promise<void>>} */
  const shortcuts = { l: () => decideTree("lost"), t: () => decideTree("present"), s: () => decideTree("skip") };
  /** @param {KeyboardEvent} event */
  function onKeyDown(event) {
    if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog")) return;
    shortcuts[event.key.toLowerCase()]?.();
  }

  pending = await loadComparison();
  const canReview = job.has_images && earlierJob.has_images;
  const note = h("small", "Each decision is saved at once as a correction of the later survey.");
  const updateButton = createButton("Update the figures", loadComparison);
  setChildren(
    root,
    canReview && createCard("Review the losses", review, note),
    createCard(
      `Change since ${earlierJob.name}`,
      figures,
      h("div.row", updateButton, h("a.button", { href: buildLink(`surveys/${job.id}`) }, "See the result")),
    ),
  );
  if (!canReview) return;
  addEventListener("keydown", onKeyDown, { signal: context.signal });
  await renderTree();
  isBusy = false;
}

/** @param {Api.SurveyComparison} comparison */
function createFigures({ counts, shift_m: shift, plots, warnings, not_compared: notCompared, ...changes }) {
  const statuses = /** @type {(keyof Api.StatusCounts)[]} */ (Object.keys(STATUS_LABELS));
  const rows = [...plots, { name: "Whole site", counts, ...changes }];
  /** @type {Column<(typeof rows)[number]>[]} */
  const columns = [["Plot", (row) => row.name]];
  for (const status of statuses)
    columns.push([STATUS_LABELS[status], (row) => formatNumber(row.counts[status]), "number"]);
  columns.push(
    changes.change_crown_m !== null && ["Crown change, m", (row) => formatNumber(row.change_crown_m, 2), "number"],
    changes.change_height_m !== null && ["Height change, m", (row) => formatNumber(row.change_height_m, 2), "number"],
  );
  return [
    createWarnings("About this comparison", warnings),
    createTable("Changes", columns, rows),
    createFactList([
      ["Shift between the flights", `${formatNumber(shift.east, 1)} m east, ${formatNumber(shift.north, 1)} m north`],
      [
        "Not on common ground",
        `${formatNumber(notCompared.before)} earlier and ${formatNumber(notCompared.after)} later trees`,
      ],
    ]),
  ];
}

/** @param {Api.Job} job @param {string} before @param {Api.SurveyComparison} comparison */
function createDownloads(job, before, { plots }) {
  const createLink = (/** @type {string} */ title, /** @type {string} */ format) =>
    createDownloadLink(title, `jobs/${job.id}/comparison`, { before, format });
  return h(
    "div.row",
    createButton("Report", () => openReportDialog(job, { before })),
    createLink("Tree list", "csv"),
    plots.length > 0 && createLink("Plot table", "plots_csv"),
    createLink("Map points", "geojson"),
  );
}

/**
 * Returns a figure of the ground around a tree, with a ring on its crown.
 * @param {Api.Job} job @param {Api.Figures} result @param {Api.ComparedTree} tree @param {Point} centre
 * @param {string} label
 */
async function createPicture(job, { image }, tree, [x, y], label) {
  const radius = Math.ceil((VIEW_CROWNS * (tree.crown_m ?? DEFAULT_CROWN_M)) / (image.gsd_m ?? 0.1) / 2);
  const box = [x - radius, y - radius, x + radius, y + radius].map(Math.round).join();
  const blob = await callApi("GET", `jobs/${job.id}/images/0/picture`, { query: { box }, responseType: "blob" });
  const canvas = h("canvas", { width: PICTURE_PX, height: PICTURE_PX, role: "img", "aria-label": `${label} flight` });
  const context = canvas.getContext("2d");
  context.drawImage(await createImageBitmap(blob), 0, 0, PICTURE_PX, PICTURE_PX);
  Object.assign(context, { strokeStyle: "#fd0", lineWidth: 2 });
  context.arc(PICTURE_PX / 2, PICTURE_PX / 2, (0.6 * PICTURE_PX) / VIEW_CROWNS, 0, 2 * Math.PI);
  context.stroke();
  return h("figure", canvas, h("figcaption", `${label}: ${job.name}`));
}
