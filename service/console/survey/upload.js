// The form that starts a survey.

import { callApi, getJson } from "../api.js";
import { createButton } from "../components.js";
import { h } from "../dom.js";
import { formatBytes, toMetres } from "../format.js";
import {
  createField,
  createForm,
  createInput,
  createNumberInput,
  createParameterField,
  createSelect,
  setOptions,
} from "../forms.js";
import { trackUpload } from "../transfers.js";
import { createFileChooser, describeImages, PLOT_FILE_HINT, sumBytes } from "./files.js";
import { measureCrown } from "./measure.js";
import { hasUploadId, retainUploadIds, uploadFiles } from "./tus.js";

/** @import { FileSelection } from "./files.js" */

/** @type {SelectOption[]} */
const HEIGHT_UNITS = [
  ["", "As the file states"],
  ["m", "Metres"],
  ["ft", "Feet"],
  ["dm", "Decimetres"],
  ["cm", "Centimetres"],
];
const ADAPTED_MODEL = "adapted";

/**
 * Returns the `form`, and `setModels`, which updates its list of models. The model of `adaptedJob` comes first.
 * @param {Api.Job | undefined} adaptedJob @param {AbortSignal} signal
 */
export function createSurveyForm(adaptedJob, signal) {
  /** Stays the same until the form changes, so that a retry after a lost response creates no second job. */
  let idempotencyKey = "";
  /** Uploads sent under `key`, which cannot be resumed once a job has them. @type {{key: string, ids: string[]}} */
  let uploaded = null;
  const renewKey = () => (idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const asOneHint = "For a mosaic in tiles, or a flight of overlapping photos: each tree is counted once.";
  const asOneField = createCheckboxField("as_one", asOneHint);
  const chooser = createFileChooser(({ images }) => {
    renewKey();
    asOneField.hidden = asOneField.querySelector("input").disabled = images.length < 2;
  });

  /** @param {FileSelection} files @param {FormValues} values @param {UploadControl} control */
  async function createJob({ images, plots, heights }, { gsd_cm, model, ...options }, control) {
    if (uploaded?.key !== idempotencyKey) {
      await checkQuota(images);
      uploaded = { key: idempotencyKey, ids: await uploadFiles(images, control) };
    }
    const body = new FormData();
    for (const id of uploaded.ids) body.append("upload", id);
    if (plots) body.append("plots", plots);
    if (heights) body.append("heights", heights);
    const modelQuery = model === ADAPTED_MODEL ? { model_of: adaptedJob.id } : { model };
    const query = { ...options, gsd_m: toMetres(gsd_cm), ...modelQuery };
    try {
      const job = await callApi("POST", "jobs", {
        body,
        query,
        headers: { "Idempotency-Key": uploaded.key },
        ...control,
      });
      retainUploadIds(images);
      return job;
    } catch (error) {
      if (error.status >= 400 && error.status < 500) uploaded = null; // no job was created
      throw error;
    }
  }

  /** @param {FormValues} values */
  async function submitSurvey(values) {
    const files = { ...chooser.selection };
    if (!files.images.length) throw new Error("Choose photos or a GeoTIFF first.");
    const job = await trackUpload(
      describeImages(files.images),
      signal,
      (control) => createJob(files, values, control),
      ({ id, name }) => [h("a", { href: `#/surveys/${id}` }, name), " is uploaded."],
    );
    if (job) location.hash = `#/surveys/${job.id}`;
  }

  const modelSelect = createSelect("model", adaptedJob ? [[ADAPTED_MODEL, ""]] : []);
  /** @param {Api.ServedModel[]} models */
  function setModels(models) {
    setOptions(modelSelect, listModelOptions(models, adaptedJob, modelSelect.value));
  }
  const fields = h(
    "div.fields",
    createField("Plots (optional)", chooser.plotsInput, `To count by stand or block: ${PLOT_FILE_HINT}`),
    createField("Name (optional)", createInput("name", { maxlength: 200, autocomplete: "off" })),
    createParameterField("model", modelSelect, "It finds only the species that it lists."),
    asOneField,
  );
  const form = createForm("Count trees", submitSurvey, chooser.element, fields, createMoreOptions(chooser, signal));
  form.addEventListener("input", renewKey);
  return { form, setModels };
}

/** The service enforces these limits too, but only after some of the images have been sent. @param {File[]} images */
async function checkQuota(images) {
  /** @type {Api.Capacity} */
  const capacity = await getJson("capacity");
  const freeBytes = Math.max(capacity.quota_bytes - capacity.bytes, 0);
  if (sumBytes(images) > capacity.max_upload_bytes)
    throw new Error(`One survey can be at most ${formatBytes(capacity.max_upload_bytes)}.`);
  if (sumBytes(images.filter((file) => !hasUploadId(file))) > freeBytes)
    throw new Error(`You have room for ${formatBytes(freeBytes)} more. Delete some surveys first.`);
  if (capacity.unfinished_jobs >= capacity.quota_jobs)
    throw new Error("You have too many unfinished surveys. Wait for one, or cancel one.");
}

/**
 * The default model has an empty value, so that it follows a promotion or a rollback. Any other that is `selected` stays
 * listed, because the service accepts every stored version.
 * @param {Api.ServedModel[]} models @param {Api.Job | undefined} adaptedJob @param {string} selected
 */
export function listModelOptions(models, adaptedJob, selected) {
  const options = models.map(({ name, version, classes }, index) => [
    index ? `${name}@${version}` : "",
    `${name}@${version} (${classes.join(", ")})`,
  ]);
  if (adaptedJob) options.unshift([ADAPTED_MODEL, `The model of ${adaptedJob.name}`]);
  return options.some(([value]) => value === selected) ? options : [...options, [selected, selected]];
}

/** @param {string} parameter @param {string} hint */
function createCheckboxField(parameter, hint) {
  const field = createParameterField(parameter, createInput(parameter, { type: "checkbox", value: "true" }), hint);
  field.classList.add("checkbox");
  return field;
}

/** @param {string} parameter @param {number} min @param {number} max @param {Child} hint */
function createNumberField(parameter, min, max, hint) {
  return createParameterField(parameter, createNumberInput(parameter, { min, max }), hint);
}

/** @param {ReturnType<typeof createFileChooser>} chooser @param {AbortSignal} signal */
function createMoreOptions({ selection, heightsInput }, signal) {
  const crownInput = createNumberInput("crown_px", { min: 2, max: 100000 });
  /** @param {number} widthPx */
  function setCrownWidth(widthPx) {
    crownInput.valueAsNumber = widthPx;
    crownInput.dispatchEvent(new Event("input", { bubbles: true }));
  }
  const openMeasureDialog = () => measureCrown(selection.images[0], signal, setCrownWidth);
  const measureButton = createButton("Measure a crown", openMeasureDialog, { class: "link" });
  const gsdInput = createNumberInput("gsd_cm", { min: 0.01, max: 10000 });
  const bandsInput = createInput("bands", { pattern: " *\\d+ *, *\\d+ *, *\\d+ *", title: "Three band numbers." });
  const fields = [
    createParameterField("gsd_m", gsdInput, "For images that do not state it."),
    createParameterField("crown_px", crownInput, [
      "Of a typical tree, if you do not know the resolution. ",
      measureButton,
    ]),
    createParameterField(
      "heights",
      heightsInput,
      "A GeoTIFF of heights above the ground. It gives each tree its height.",
    ),
    createParameterField("heights_unit", createSelect("heights_unit", HEIGHT_UNITS), "If the file does not state it."),
    createNumberField("min_height_m", 0, 130, "With a height model: lower crowns are shrubs, and are not counted."),
    createCheckboxField("within_plots", "Skips the ground outside the plots, which is faster."),
    createCheckboxField("vigour", "Orthomosaics and whole flights are always measured."),
    createCheckboxField("gaps", "In a plantation: the spacing, the empty positions and the share that is stocked."),
    createNumberField("row_spacing_m", 0.7, 30, "For missing trees: between rows. Leave it empty to have it measured."),
    createNumberField("tree_spacing_m", 0.7, 30, "For missing trees in hedgerows: the planting distance in a row."),
    createNumberField("canopy_height_m", -1000, 1000, "For drone photos: the treetops' height above take-off."),
    createNumberField("heading_deg", -360, 360, "For an edited photo: where its top points, clockwise from north."),
    createNumberField("confidence", 0.01, 1, "From 0 to 1. Leave it empty to let the model choose."),
    createNumberField("scale", 0.001, 16, "For a model that states no resolution: how much to enlarge the image."),
    createParameterField("bands", bandsInput, "For multispectral rasters: red, green and blue, as in 3,2,1."),
  ];
  return h("details", h("summary", "More options"), h("div.fields", fields));
}
