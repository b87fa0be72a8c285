// Every model version's scores on one dataset. Scores on different datasets are not comparable, so are never mixed.

import { postJson } from "../api.js";
import { createAnnotated, createButton, createCard, createTable, createWarnings } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatPercent, formatSignificant } from "../format.js";
import { createCheckbox, createParameterField, createSelect, setOptions } from "../forms.js";
import { LABELS } from "../labels.js";
import { createEndButton, createStateBadge, createWorkerNotice, isUnfinished } from "../tasks.js";
import { createDownloadLink } from "../transfers.js";

/** @typedef {{reference: string, evaluation?: Api.EvaluationResponse}} ScoreRow */
/** @typedef {[Api.ModelVersion[], Api.EvaluationResponse[], Api.DatasetResponse[], Api.Capacity]} ComparisonData */

/** @type {[heading: string, name: string, format: (value: number) => string][]} */
const METRICS = [
  ["Count error", "relative_bias", (fraction) => `${fraction > 0 ? "+" : ""}${formatPercent(fraction, 1)}`],
  ["Trees off per image", "mae", formatSignificant],
  ["mAP50", "ap50", (fraction) => formatPercent(fraction, 1)],
  ["Precision", "precision", formatPercent],
  ["Recall", "recall", formatPercent],
];
const METRIC_HELP =
  "Count error is how far the total is from the labelled one. Precision is the share of boxes that are trees, and " +
  "recall the share of trees that are found. The small figures are 95% intervals.";

/** @param {PageContext} context @param {() => unknown} refresh */
export function createComparison({ query, updateQuery }, refresh) {
  let [datasetId, anySpecies] = [query.dataset, Boolean(query.any_species)];
  /** @type {ComparisonData} */
  let latestData;
  function applyFilters(ignoreSpecies = anySpecies) {
    [datasetId, anySpecies] = [datasetSelect.value, ignoreSpecies];
    updateQuery({ dataset: datasetId, any_species: anySpecies });
    renderData(latestData);
  }
  const datasetSelect = createSelect("dataset", [], { onchange: () => applyFilters() });
  const speciesCheckbox = createCheckbox(LABELS.any_species, applyFilters, anySpecies);
  const controls = h("div.fields", createParameterField("dataset", datasetSelect), speciesCheckbox);
  const body = h("div.stack");

  /** @param {ComparisonData} data */
  function renderData(data) {
    latestData = data;
    const [versions, evaluations, datasets, capacity] = data;
    const readyDatasets = datasets.filter(({ state }) => state === "done");
    const datasetNames = new Map(readyDatasets.map(({ id, name }) => [id, name]));
    for (const { dataset: id, dataset_name: name, state } of evaluations)
      if (state === "done" && !datasetNames.has(id)) datasetNames.set(id, `${name} (deleted)`);
    setOptions(datasetSelect, [...datasetNames], datasetId);
    controls.hidden = !datasetNames.size;
    if (!datasetNames.size) {
      const uploadLink = h("a", { href: "#/training" }, "upload a labelled dataset");
      return setChildren(body, h("p.muted", "To compare versions, first ", uploadLink, "."));
    }
    const matches = evaluations.filter(
      ({ dataset, any_species }) => dataset === datasetSelect.value && any_species === anySpecies,
    );
    const rows = versions.map(({ reference }) => ({
      reference,
      evaluation: matches.find(({ model }) => model === reference),
    }));
    const canScore = readyDatasets.some(({ id }) => id === datasetSelect.value);
    /** @type {Column<ScoreRow>[]} */
    const columns = [["Version", ({ reference }) => h("strong", reference)]];
    for (const [heading, name, format] of METRICS)
      columns.push([heading, ({ evaluation }) => createScoreCell(evaluation?.scores?.[name], format), "number"]);
    columns.push(["", (row) => h("div.row", createActions(row, canScore))]);
    setChildren(
      body,
      matches.some(isUnfinished) && createWorkerNotice(capacity.training_workers, "score models"),
      createTable("Scores", columns, rows, { list: true }),
      h("small", METRIC_HELP),
      createWarnings("About these scores", [...new Set(rows.flatMap(({ evaluation }) => evaluation?.warnings ?? []))]),
    );
  }

  /** @param {ScoreRow} row @param {boolean} canScore */
  function createActions({ reference, evaluation }, canScore) {
    if (evaluation?.state === "done") return createDownloadLink("Report", `evaluations/${evaluation.id}/report`);
    const badge = evaluation && createStateBadge(evaluation);
    if (evaluation && isUnfinished(evaluation)) return [badge, createEndButton("evaluations", evaluation, refresh)];
    const startEvaluation = () =>
      postJson("evaluations", { model: reference, dataset: datasetSelect.value, any_species: anySpecies }).then(
        refresh,
      );
    return [badge, canScore && createButton("Score", startEvaluation, { "aria-label": `Score ${reference}` })];
  }

  return { element: createCard("Compare scores", controls, body), renderData };
}

/** @param {Record<string, number | null> | undefined} score @param {(value: number) => string} format */
function createScoreCell(score, format) {
  if (!score) return null;
  return createAnnotated(format(score.value), score.low !== null && `${format(score.low)} to ${format(score.high)}`);
}
