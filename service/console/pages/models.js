// The Models page: the default model, uploads, and the list of versions.

import { callApi, getJson, toFormData } from "../api.js";
import {
  createAnnotated,
  createButton,
  createCard,
  createFactList,
  createTable,
  createTime,
  showToast,
} from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatResolution, toMetres } from "../format.js";
import { createField, createForm, createInput, createNumberInput, createParameterField } from "../forms.js";
import { isUnfinished, startPolling } from "../tasks.js";
import { createDownloadLink, trackUpload } from "../transfers.js";
import { createComparison } from "./comparison.js";
import { confirmDeletion, confirmPromotion, confirmRollback } from "./promotion.js";

const SOURCE_LABELS = {
  upload: "Uploaded",
  run: "Trained here",
  bundled: "Comes with crowncount",
  "command line": "Given at start-up",
};

export function createModelNameInput(required = false) {
  const pattern = "[\\p{L}\\p{N}_]([\\p{L}\\p{M}\\p{N}_ .\\-]*[\\p{L}\\p{M}\\p{N}_])?";
  const title = "Letters, digits, spaces and . - _";
  return createInput("name", { maxlength: 64, autocomplete: "off", pattern, title, required });
}

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderModels(root, context) {
  const [defaultPanel, versionList] = [h("div.stack"), h("div")];
  const comparison = createComparison(context, () => refresh());
  const onChanged = (/** @type {string} */ message) => refresh().then(() => showToast(message));

  /** @param {[Api.ModelVersions, Api.Evaluations, Api.Datasets, Api.Runs, Api.Capacity]} data */
  function renderData([catalog, { evaluations }, { datasets }, { runs }, capacity]) {
    const defaultVersion = catalog.versions.find(({ reference }) => reference === catalog.default);
    /** @param {Api.ModelVersion} version */
    function createActions(version) {
      const { id, reference, promoted } = version;
      const onPromote = () => confirmPromotion(version, catalog, evaluations, runs, onChanged);
      const onDelete = () => confirmDeletion(version, catalog, evaluations, onChanged);
      return [
        !promoted && createButton("Promote", onPromote, { "aria-label": `Promote ${reference}` }),
        createDownloadLink("Download", `versions/${id}/file`),
        !promoted && createButton("Delete", onDelete, { class: "danger", "aria-label": `Delete ${reference}` }),
      ];
    }
    /** @param {Api.ModelVersion} version */
    function createNameCell(version) {
      const status = version === defaultVersion ? "In use" : version.promoted && "Promoted";
      return h("div", h("strong", version.reference), " ", status && h("span.badge.done", status));
    }
    /** @type {Column<Api.ModelVersion>[]} */
    const columns = [
      ["Version", createNameCell],
      ["Species", ({ model }) => model.classes.join(", ")],
      ["Resolution", ({ model }) => formatResolution(model.gsd_m) || "not stated"],
      ["Origin", (version) => createAnnotated(SOURCE_LABELS[version.source], createTime(version.created_at))],
      ["", (version) => version.id && h("div.row", createActions(version))],
    ];
    setChildren(versionList, createTable("Versions", columns, catalog.versions, { list: true }));
    setChildren(defaultPanel, createDefaultModelPanel(catalog, defaultVersion, onChanged));
    comparison.renderData([catalog.versions, evaluations, datasets, capacity]);
    return evaluations.some(isUnfinished);
  }

  /** @param {FormValues} values @param {HTMLFormElement} form */
  async function uploadModel({ file, name, gsd_cm, confidence }, form) {
    const query = { name, gsd_m: toMetres(gsd_cm), confidence };
    /** @param {Api.ModelVersion} version */
    const describeVersion = ({ reference }) => `${reference} is uploaded. Score it before you promote it.`;
    const version = await trackUpload(
      file.name,
      context.signal,
      (control) => callApi("POST", "versions", { body: toFormData(file), query, ...control }),
      describeVersion,
    );
    form.reset();
    if (version) await onChanged(describeVersion(version));
  }

  const listAll = (/** @type {string} */ path) => getJson(path, { limit: 200 });
  const loadData = () =>
    Promise.all([
      getJson("versions"),
      listAll("evaluations"),
      listAll("datasets"),
      listAll("runs"),
      getJson("capacity"),
    ]);
  const refresh = await startPolling(context, loadData, renderData);
  const fileInput = createInput("file", { type: "file", required: true, accept: ".onnx,.pt" });
  const fields = h(
    "div.fields",
    createField("Model file", fileInput, "A YOLO detector, as .onnx or .pt."),
    createField("Model name (optional)", createModelNameInput(), "A name in use makes its next version."),
    createParameterField(
      "gsd_m",
      createNumberInput("gsd_cm", { min: 0.01, max: 10000 }),
      "What it was trained at, if the file does not say.",
    ),
    createParameterField(
      "confidence",
      createNumberInput("confidence", { min: 0.01, max: 1 }),
      "Its default threshold, if not the file's.",
    ),
  );
  const uploadCard = createCard("Upload a model", createForm("Upload model", uploadModel, fields));
  const topRow = h("div.columns", createCard("In use", defaultPanel), uploadCard);
  setChildren(root, h("h1", "Models"), topRow, createCard("Versions", versionList), comparison.element);
}

/** @param {Api.ModelVersions} catalog @param {Api.ModelVersion} version @param {(message: string) => unknown} onChanged */
function createDefaultModelPanel(catalog, { reference, model, source }, onChanged) {
  const facts = createFactList([
    ["Version", h("strong", reference)],
    ["Species", model.classes.join(", ")],
    ["Resolution", formatResolution(model.gsd_m)],
    ["Confidence", source === "bundled" ? "chosen for each image" : model.confidence],
  ]);
  const pinnedNotice = "This service was started with that model, so it stays in use here whatever is promoted.";
  const rollbackLabel = catalog.pinned ? "Undo the last promotion" : `Roll back to ${catalog.rolls_back_to}`;
  const rollbackButton = createButton(rollbackLabel, () => confirmRollback(catalog, onChanged));
  return [facts, catalog.pinned && h("p.notice", pinnedNotice), catalog.rolls_back_to && h("div", rollbackButton)];
}
