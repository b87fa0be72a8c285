// Adapting a survey's model to its checked patches, which surveys the image again as a new survey.

import { getJson, postJson } from "../api.js";
import { createButton, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { openDialog } from "../forms.js";
import { substituteLabels } from "../labels.js";
import { buildLink } from "../route.js";
import { createEndButton, createProgressBar, createStateBadge, isUnfinished, startPolling } from "../tasks.js";
import { createDownloadLink } from "../transfers.js";

const DESCRIPTION =
  "It tunes the model on your checked patches and counts again, as a new survey that keeps your corrections. " +
  "Nobody else's model changes.";
const SAMPLE_WARNING =
  "The model learns from your checked patches, so they stop counting as a sample. The new survey will have no " +
  "estimate until you check new patches in it. This survey and its estimate stay as they are.";

/** The `element` is empty until the first `refresh`. @param {Api.Job} job @param {PageContext} context */
export function createAdaptationPanel(job, context) {
  const element = h("div.stack");
  /** @type {Promise<() => Promise<void>> | null} */
  let polling = null;

  /** @returns {Promise<[Api.Adaptations, Api.Adaptable]>} */
  const loadData = () => Promise.all([getJson("adaptations"), getJson(`jobs/${job.id}/adaptable`)]);

  /** @param {[Api.Adaptations, Api.Adaptable]} data */
  function renderData([{ adaptations }, { possible, reason }]) {
    const task = adaptations.find((adaptation) => adaptation.adapted_from === job.id);
    if (task && isUnfinished(task)) {
      const status = h("div.row.spread", createStateBadge(task), createEndButton("adaptations", task, refresh));
      setChildren(element, status, createProgressBar(task));
      return true;
    }
    const startAdaptation = () => postJson("adaptations", { job: job.id }).then(refresh);
    const notes = [h("p", DESCRIPTION), h("p.notice", SAMPLE_WARNING)];
    const confirmAdaptation = () => openDialog("Adapt the model?", "Yes, adapt it", startAdaptation, notes);
    setChildren(
      element,
      task && createOutcome(task),
      h("div", createButton("Adapt the model", confirmAdaptation, { disabled: !possible })),
      h("small", possible ? DESCRIPTION : substituteLabels(reason)),
    );
    return null;
  }

  async function refresh() {
    try {
      if (polling) return await (await polling)();
      polling = startPolling(context, loadData, renderData);
      await polling;
    } catch (error) {
      polling = null;
      showToast(error.message, "error");
    }
  }

  return { element, refresh };
}

/** @param {Api.AdaptationResponse} task */
function createOutcome(task) {
  if (task.state !== "done") return createStateBadge(task);
  const link = task.job && [" ", h("a", { href: `#/surveys/${task.job}` }, "Open the new survey"), "."];
  return h(task.job && !task.cut_short ? "p.notice.success" : "p.notice", substituteLabels(task.message), link);
}

/** For a survey that was counted with an adapted model. @param {Api.Job} job */
export function createAdaptedModelLinks(job) {
  const sourceLink = h("a", { href: `#/surveys/${job.adapted_from}` }, "an earlier one");
  const reuseLink = h("a.button", { href: buildLink("surveys", { model_of: job.id }) }, "Count other images with it");
  return [
    h("p", "This survey was counted with a model adapted on ", sourceLink, "."),
    h("div.row", reuseLink, createDownloadLink("Download the model", `jobs/${job.id}/model`)),
  ];
}
