// The page of one training run, with its loss and score curves.

import { getJson } from "../api.js";
import { createCard, createFactList, createWarnings } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatPercent, formatSignificant } from "../format.js";
import { LABELS } from "../labels.js";
import { buildLink } from "../route.js";
import * as tasks from "../tasks.js";
import { createChart } from "./chart.js";

/** @typedef {{epoch: number, seconds: number, losses: Record<string, number>, val?: Record<string, number>}} Epoch */

const METRIC_LABELS = { ap50: "mAP50", ap50_95: "mAP50-95", precision: "Precision", recall: "Recall" };

/** @param {Api.RunResponse} run */
export const getEpochs = (run) => /** @type {Epoch[]} */ (run.epochs);

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderRun(root, context) {
  /** @param {[Api.RunResponse, Api.Capacity, Api.ModelVersions]} data */
  function renderData([run, capacity, catalog]) {
    const endButton = tasks.createEndButton("runs", run, (deleted) =>
      deleted ? location.assign("#/training") : refresh(),
    );
    const settings = [
      [LABELS.dataset, run.dataset_name],
      ["Started from", run.start_from ?? (run.from_bundled ? "the bundled model" : "scratch")],
      ...Object.entries(run.hyperparameters).map(([name, value]) => [LABELS[name] ?? name, [value].flat().join(", ")]),
    ];
    const status = h("div.row", tasks.createStateBadge(run), h("span", describeProgress(run)));
    setChildren(
      root,
      tasks.createTaskHeader(`Training ${run.name}`, run, h("a", { href: "#/training" }, "All runs"), endButton),
      tasks.isUnfinished(run) && tasks.createWorkerNotice(capacity.training_workers, "train"),
      createWarnings("Warnings", run.warnings),
      run.model && createOutcome(run, catalog),
      h("section.card", status, tasks.createProgressBar(run)),
      run.epochs.length > 0 && createCharts(run),
      createCard("Settings", createFactList(settings)),
    );
    return tasks.isUnfinished(run);
  }
  const loadData = () => Promise.all([getJson(`runs/${context.id}`), getJson("capacity"), getJson("versions")]);
  const refresh = await tasks.startPolling(context, loadData, renderData);
}

/** @param {Api.RunResponse} run @param {Api.ModelVersions} catalog */
function createOutcome({ model, dataset }, { versions }) {
  const version = versions.find(({ reference }) => reference === model);
  if (!version) return h("p.notice", `It made ${model}, which has since been deleted.`);
  const linkText = version.promoted ? "It is promoted: see its scores" : "Compare its scores, and promote it";
  return h("p.notice.success", `It made ${model}. `, h("a", { href: buildLink("models", { dataset }) }, linkText), ".");
}

/** @param {Api.RunResponse} run */
export function describeProgress(run) {
  const last = getEpochs(run).at(-1);
  if (!last) return run.state === "running" ? "Preparing the first epoch…" : "";
  const position = `Epoch ${last.epoch} of ${run.planned_epochs}`;
  if (!tasks.isUnfinished(run)) return position;
  const minutes = Math.ceil(((last.seconds / last.epoch) * (run.planned_epochs - last.epoch)) / 60);
  if (!minutes) return `${position}, choosing thresholds…`;
  return `${position}, about ${minutes > 90 ? `${Math.round(minutes / 60)} h` : `${minutes} min`} to go`;
}

/** @param {Api.RunResponse} run */
function createCharts(run) {
  const epochs = getEpochs(run);
  /** @param {string} name @param {(epoch: Epoch) => number | undefined} getValue */
  function createSeries(name, getValue) {
    const points = epochs.map((epoch) => [epoch.epoch, getValue(epoch)]);
    return { name, points: points.filter(([, value]) => typeof value === "number") };
  }
  const losses = Object.keys(epochs[0].losses).map((name) => createSeries(name, (epoch) => epoch.losses[name]));
  const scores = Object.entries(METRIC_LABELS).map(([name, label]) => createSeries(label, ({ val }) => val?.[name]));
  const lossChart = createChart("Losses", losses, run.planned_epochs, formatSignificant);
  const scoreChart = createChart("Validation scores", scores, run.planned_epochs, formatPercent, 1);
  const lossCard = createCard("Losses: lower is better", lossChart);
  return h("div.columns", lossCard, createCard("Validation scores: higher is better", scoreChart));
}
