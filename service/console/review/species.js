// Naming every tree's species with a classifier, and correcting the trees that it is least certain of.

import { buildUrl, callApi, getJson, postJson, toFormData } from "../api.js";
import { createButton, createCard, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatNumber, formatPercent } from "../format.js";
import { createField, createInput, openDialog } from "../forms.js";
import { createEndButton, createProgressBar, createStateBadge, isUnfinished } from "../tasks.js";
import { createDownloadLink } from "../transfers.js";
import { waitForSaves } from "./save-queue.js";

const INSTRUCTIONS =
  "Choose “Correct trees”, and rename 5 to 20 trees of each species. A classifier then names the others. " +
  "Your own names never change, and a tree that is like none of your examples keeps its name.";
const CONTEXT_FACTOR = 1.5; // a thumbnail's side, as a multiple of the crown's
const POLL_WAIT_S = 1;

/**
 * `onChange` must reload the result, and then call `showSummary`.
 * @param {Api.Job} job @param {() => Promise<void>} onChange @param {AbortSignal} signal
 */
export function createSpeciesPanel(job, onChange, signal) {
  const content = h("div.stack");
  /** @type {Api.Summary} */
  let summary;
  /** The task that is being followed, or the last one if it failed. @type {Api.Classification | null} */
  let task = null;
  const getPath = (/** @type {string} */ resource) => `jobs/${job.id}/images/${summary.image}/${resource}`;

  /** @param {Api.Summary} newSummary */
  async function showSummary(newSummary) {
    const isUnchanged = summary?.revision === newSummary.revision && summary.image === newSummary.image;
    summary = newSummary;
    if (isUnchanged) return;
    try {
      /** @type {Api.SpeciesNaming} */
      const naming = await getJson(getPath("species"));
      if (summary.revision > naming.revision || summary.image !== newSummary.image) return;
      if (task && isUnfinished(task)) return;
      if (naming.task) await followTask(naming.task);
      else renderNaming(naming);
    } catch (error) {
      showToast(error.message, "error");
    }
  }

  /** @param {Api.Classification} newTask */
  async function followTask(newTask) {
    try {
      for (task = newTask; isUnfinished(task) && !signal.aborted;) {
        const cancelButton = createEndButton("classifications", task, () => {});
        setChildren(content, h("div.row.spread", createStateBadge(task), cancelButton), createProgressBar(task));
        task = await getJson(`classifications/${task.id}`, { wait: POLL_WAIT_S });
      }
    } finally {
      if (task.state !== "failed") task = null;
    }
    if (!signal.aborted) await reloadAll();
  }

  async function reloadAll() {
    summary = { ...summary, revision: -1 };
    await onChange();
  }

  /** Does not wait for a task, so that a dialog closes at once. @param {() => Promise<Api.SpeciesNaming>} send */
  async function changeNaming(send) {
    await waitForSaves();
    task = null;
    await send();
    await reloadAll();
  }

  const fitClassifier = () => changeNaming(() => postJson(getPath("species"), {}));

  function promptForClassifier() {
    const input = createInput("file", { type: "file", required: true, accept: ".json" });
    const field = createField("Classifier file", input, "A classifier.json that you downloaded from another survey.");
    /** @param {FormValues} values */
    const upload = ({ file }) => changeNaming(() => callApi("PUT", getPath("classifier"), { body: toFormData(file) }));
    openDialog("Use a saved classifier", "Name the trees", upload, field);
  }

  /** A classifier that was fitted to this survey's examples is fitted again. @param {number} id @param {string} species */
  async function renameTree(id, species) {
    await waitForSaves();
    try {
      await postJson(getPath("edits"), { revision: summary.revision, edits: [{ op: "rename", id, species }] });
      if (summary.result.classifier?.examples) await postJson(getPath("species"), {});
    } finally {
      await reloadAll();
    }
  }

  /** @param {Api.Tree} tree @param {string[]} speciesNames */
  function createUncertainTree({ id, box: [left, top, right, bottom], species, species_probability }, speciesNames) {
    const radius = (CONTEXT_FACTOR * Math.max(right - left, bottom - top)) / 2;
    const [x, y] = [(left + right) / 2, (top + bottom) / 2];
    const box = [x - radius, y - radius, x + radius, y + radius].map(Math.round).join();
    const picture = h("img", { src: buildUrl(getPath("picture"), { box }), alt: `Tree ${id}`, loading: "lazy" });
    const buttons = speciesNames.map((name) =>
      createButton(name, () => renameTree(id, name), { "aria-label": `Tree ${id} is ${name}` }),
    );
    const caption = h("small", `${species}, ${formatPercent(species_probability)}`);
    return h("div.stack", h("div.thumbnail", picture), caption, h("div.row", buttons));
  }

  /** @param {Api.SpeciesNaming} naming */
  function renderNaming({ examples, classifier_species: classifierSpecies, least_certain: leastCertain }) {
    const exampleCounts = Object.entries(examples).map(([name, count]) => `${formatNumber(count)} ${name}`);
    const buttons = [
      createButton("Name all trees", fitClassifier, { class: "primary", disabled: !exampleCounts.length }),
      createButton("Find palms and bananas", () => changeNaming(() => postJson(getPath("species"), { bundled: true }))),
      createButton("Use a saved classifier", promptForClassifier),
      classifierSpecies && createDownloadLink("Download the classifier", getPath("classifier")),
      classifierSpecies && createButton("Undo naming", () => changeNaming(() => callApi("DELETE", getPath("species")))),
    ];
    const speciesNames = [...new Set([...(classifierSpecies ?? []), ...Object.keys(examples), "tree"])];
    const uncertainTrees = leastCertain.map((tree) => createUncertainTree(tree, speciesNames));
    setChildren(
      content,
      task && createStateBadge(task),
      h("p", exampleCounts.length ? `Your examples: ${exampleCounts.join(", ")}.` : "You have no examples yet."),
      h("small", INSTRUCTIONS),
      h("div.row", buttons),
      uncertainTrees.length > 0 && [
        h("p", "The classifier is least certain of these trees. Choose the species of the one in each frame."),
        h("div.uncertain-trees", uncertainTrees),
      ],
    );
  }

  return { element: job.has_images && createCard("Name the species", content), showSummary };
}
