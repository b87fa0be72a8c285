// The dialogs that promote, roll back and delete model versions. Their messages come from the service's response.

import { callApi } from "../api.js";
import { createWarnings } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatNumber, formatPercent } from "../format.js";
import { openDialog } from "../forms.js";

/** @typedef {(message: string) => unknown} ChangeListener */

const RETRY_DELAY_MS = 2000;
const BIAS_WARNING_THRESHOLD = 0.1;
const BUILD_NOTICE =
  "Nothing has changed yet: the model is being prepared, which takes minutes on a GPU. Keep this open.";

/** @param {Api.ModelVersions} catalog */
const describePinned = (catalog) => `${catalog.default} stays in use here, because this service was started with it.`;

/**
 * While an engine is being built, the service responds 503 and changes nothing. This retries until the dialog closes.
 * @param {{title: string, submitLabel: string, path: string, query?: Query}} request
 * @param {(catalog: Api.ModelVersions) => unknown} onDone @param {Child[]} children
 */
function confirmChange({ title, submitLabel, path, query }, onDone, ...children) {
  const status = h("div", { role: "status" });
  async function submitChange() {
    try {
      onDone(await callApi("POST", path, { query }));
    } catch (error) {
      if (error.status !== 503) throw error;
      setChildren(status, h("p.notice", BUILD_NOTICE));
      await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      if (dialog.open) await submitChange();
    } finally {
      setChildren(status);
    }
  }
  const dialog = openDialog(title, submitLabel, submitChange, children, status);
}

/**
 * @param {Api.ModelVersion} version @param {Api.ModelVersions} catalog @param {Api.EvaluationResponse[]} evaluations
 * @param {Api.RunResponse[]} runs @param {ChangeListener} onChanged
 */
export function confirmPromotion(version, catalog, evaluations, runs, onChanged) {
  const { id, reference } = version;
  const defaultVersion = catalog.versions.find((candidate) => candidate.reference === catalog.default);
  const description =
    "Once it has passed a self-check, new surveys count with it. Earlier ones keep their counts, and you can roll back.";
  confirmChange(
    { title: `Promote ${reference}?`, submitLabel: "Yes, promote it", path: `versions/${id}/promote` },
    (updated) => {
      if (updated.pinned) onChanged(`${describePinned(updated)} ${reference} is promoted for services that were not.`);
      else onChanged(`${reference} is promoted.`);
    },
    catalog.pinned ? h("p.notice", describePinned(catalog)) : h("p", description),
    createWarnings("Before you do", listPromotionWarnings(version, defaultVersion, evaluations, runs)),
  );
}

/** @param {Api.ModelVersions} catalog @param {ChangeListener} onChanged */
export function confirmRollback(catalog, onChanged) {
  const title = catalog.pinned ? "Undo the last promotion?" : `Roll back to ${catalog.rolls_back_to}?`;
  confirmChange(
    { title, submitLabel: "Yes, roll back", path: "versions/rollback", query: { to: catalog.rolls_back_to } },
    (updated) => {
      if (updated.pinned) onChanged(`${describePinned(updated)} The last promotion is undone.`);
      else onChanged(`Rolled back to ${updated.default}.`);
    },
    catalog.pinned ? h("p.notice", describePinned(catalog)) : h("p", "Earlier surveys keep their counts."),
  );
}

/**
 * @param {Api.ModelVersion} version @param {Api.ModelVersions} catalog @param {Api.EvaluationResponse[]} evaluations
 * @param {ChangeListener} onChanged
 */
export function confirmDeletion({ id, reference, has_weights }, { earlier }, evaluations, onChanged) {
  const completed = evaluations.filter(({ model, state }) => model === reference && state === "done");
  const datasetNames = [...new Set(completed.map(({ dataset_name }) => dataset_name))];
  const index = earlier.indexOf(reference);
  const losses = [
    "Its model file. Download it first if you may need it again.",
    has_weights && "Its weights, so no training run can start from it.",
    datasetNames.length > 0 && `Its scores and reports on ${datasetNames.join(", ")}.`,
    "Adapting: the surveys that it counted can no longer be adapted.",
    `Its name: programs that ask for ${reference} get an error.`,
    index >= 0 && `Rolling back to it. That rollback will go to ${earlier[index + 1]}.`,
  ];
  openDialog(
    `Delete ${reference}?`,
    "Yes, delete it",
    () => callApi("DELETE", `versions/${id}`).then(() => onChanged(`${reference} is deleted.`)),
    createWarnings("These are lost with it", losses.filter(Boolean)),
    h("p", "Surveys that used it keep their results and corrections."),
  );
}

/**
 * The self-check shows only that a model runs, so its evaluations and its training run supply the warnings.
 * @param {Api.ModelVersion} version @param {Api.ModelVersion} defaultVersion @param {Api.EvaluationResponse[]} evaluations
 * @param {Api.RunResponse[]} runs
 */
export function listPromotionWarnings({ reference, model }, defaultVersion, evaluations, runs) {
  const completed = evaluations.filter((evaluation) => evaluation.model === reference && evaluation.state === "done");
  const missingClasses = defaultVersion.model.classes.filter((name) => !model.classes.includes(name));
  const warnings = [...(runs.find((run) => run.model === reference)?.warnings ?? [])];
  if (!completed.length) warnings.push("It has not been scored on any dataset.");
  warnings.push(...completed.flatMap(listEvaluationWarnings));
  if (missingClasses.length)
    warnings.push(`It does not know ${missingClasses.join(", ")}, which ${defaultVersion.reference} counts.`);
  return [...new Set(warnings)];
}

/** @param {Api.EvaluationResponse} evaluation */
function listEvaluationWarnings({ dataset_name: dataset, scores, species, warnings }) {
  const bias = scores.relative_bias.value;
  const messages = [];
  if (Math.abs(bias) > BIAS_WARNING_THRESHOLD)
    messages.push(`On ${dataset} it counts ${formatPercent(Math.abs(bias))} too ${bias > 0 ? "many" : "few"} trees.`);
  for (const [name, { labelled, recall }] of Object.entries(species))
    if (labelled.value > 0 && !recall.value)
      messages.push(`On ${dataset} it finds none of the ${formatNumber(labelled.value)} labelled ${name}.`);
  return [...messages, ...warnings];
}
