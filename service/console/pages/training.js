// The Training page: datasets, the form that starts a run, and the list of runs.

import { callApi, getJson, postJson, toFormData } from "../api.js";
import { createAnnotated, createCard, createMessageList, createTable, createTime } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatCount, formatNumber, formatPercent, formatResolution, toMetres } from "../format.js";
import {
  createField,
  createForm,
  createInput,
  createNumberInput,
  createParameterField,
  createSelect,
  setOptions,
  validateForm,
} from "../forms.js";
import { createEndButton, createStateBadge, createWorkerNotice, isUnfinished, startPolling } from "../tasks.js";
import { trackUpload } from "../transfers.js";
import { createModelNameInput } from "./models.js";
import { getEpochs } from "./run.js";

const FROM_SCRATCH = "scratch";
const ARCHITECTURES = [
  ["yolov8n-cmea-dpsa", "Forests: YOLOv8n-CMEA-DPSA"],
  ["yolo11-oam", "Orchards: YOLO11-OAM"],
  ["yolov8n", "YOLOv8n"],
  ["yolo11n", "YOLO11n"],
];
const RECIPES = [
  ["finetune", "Small dataset, or no GPU"],
  ["cmea-dpsa", "The forest paper's"],
  ["oam", "The orchard paper's"],
];
/** @type {[name: string, limits: Attributes, hint?: string][]} */
const HYPERPARAMETERS = [
  ["epochs", { min: 1, max: 2000, step: 1 }, "Passes over the training images."],
  ["imgsz", { min: 64, max: 2048, step: 32 }, "A multiple of 32."],
  ["batch", { min: 1, max: 256, step: 1 }, "Lower it if memory runs out."],
  ["lr", { min: 0.000001, max: 1 }],
  ["validations", { min: 1, max: 2000, step: 1 }, "How often to score it on the way."],
  ["seed", { min: 0, step: 1 }],
];
const START_HINT = "It saves many labels, but must be of the network's family. The bundled model is a YOLOv8n.";

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderTraining(root, context) {
  const [notice, datasetList, runList] = [h("div"), h("div"), h("div")];
  let datasetId = context.query.dataset;
  const datasetSelect = createSelect("dataset", [], {
    required: true,
    onchange: ({ target }) => selectDataset(target.value),
  });
  const startSelect = createSelect("start_from", []);

  /** @param {string} id */
  function selectDataset(id) {
    datasetId = id;
    context.updateQuery({ dataset: id });
  }

  /** @type {(collection: string) => Column<Task>} */
  const createEndColumn = (collection) => [
    "",
    (task) => h("div.row", [createEndButton(collection, task, () => refresh())]),
  ];

  /** @param {[Api.Datasets, Api.Runs, Api.ModelVersions, Api.Capacity, string]} data */
  function renderData([{ datasets }, { runs }, { versions }, capacity]) {
    setOptions(datasetSelect, listDatasetOptions(datasets, datasetId ?? datasetSelect.value), datasetId);
    setOptions(startSelect, [
      ["", "The bundled model"],
      [FROM_SCRATCH, "Nothing: learn from scratch"],
      ...versions.filter((version) => version.has_weights).map(({ id, reference }) => [id, reference]),
    ]);
    const datasetColumns = [...DATASET_COLUMNS, createEndColumn("datasets")];
    const runColumns = [...RUN_COLUMNS, createEndColumn("runs")];
    setChildren(notice, createWorkerNotice(capacity.training_workers, "train (it needs the train extra)"));
    setChildren(
      datasetList,
      createTable("Datasets", datasetColumns, datasets, { list: true, empty: "There are no datasets yet." }),
    );
    setChildren(runList, createTable("Runs", runColumns, runs, { list: true, empty: "There are no runs yet." }));
    return [...datasets, ...runs].some(isUnfinished);
  }

  const listAll = (/** @type {string} */ path) => getJson(path, { limit: 200 });
  const loadData = () =>
    Promise.all([listAll("datasets"), listAll("runs"), getJson("versions"), getJson("capacity"), datasetId]);
  const refresh = await startPolling(context, loadData, renderData);
  const datasetForm = createDatasetForm(context.signal, ({ id }) => {
    selectDataset(id);
    return refresh();
  });
  setChildren(
    root,
    h("h1", "Training"),
    notice,
    createCard("1. Upload labelled images", datasetForm, datasetList),
    createCard("2. Train a model", createRunForm(datasetSelect, startSelect, refresh)),
    createCard("3. Follow the runs", runList),
  );
}

/**
 * An unusable dataset is listed only if it is the selected one, and the service then says why it is unusable.
 * @param {Api.DatasetResponse[]} datasets @param {string} selectedId
 */
function listDatasetOptions(datasets, selectedId) {
  const options = datasets.flatMap((dataset) => {
    const { id, name, splits } = dataset;
    if (isUnfinished(dataset)) return [[id, `${name} (being checked)`]];
    if (splits.train && splits.val) return [[id, name]];
    return id === selectedId ? [[id, `${name} (unusable for training)`]] : [];
  });
  return options.length ? options : [["", "Upload a dataset first"]];
}

/** @param {Api.DatasetResponse} dataset */
const getSplits = (dataset) => /** @type {Record<string, {images: number, crowns: number[]}>} */ (dataset.splits);

/** @param {Api.DatasetResponse} dataset */
function describeSplits(dataset) {
  const parts = Object.entries(getSplits(dataset)).map(([name, { images }]) => `${formatNumber(images)} ${name}`);
  return parts.join(", ");
}

/** @param {Api.DatasetResponse} dataset */
function createCrownsCell(dataset) {
  const { classes, warnings } = dataset;
  const classCounts = classes.map((name, label) => {
    const count = Object.values(getSplits(dataset)).reduce((sum, split) => sum + split.crowns[label], 0);
    return `${formatNumber(count)} ${name}`;
  });
  const details = h(
    "details.notice",
    h("summary", formatCount(warnings.length, "warning")),
    createMessageList(warnings),
  );
  return classes.length > 0 && h("div", classCounts.join(", "), warnings.length > 0 && details);
}

/** @param {Api.RunResponse} run */
function formatBestScore(run) {
  const scores = getEpochs(run).flatMap(({ val }) => (val ? [val.ap50 ?? 0] : []));
  return scores.length > 0 && formatPercent(Math.max(...scores), 1);
}

/** @type {Column<Api.DatasetResponse>[]} */
const DATASET_COLUMNS = [
  [
    "Dataset",
    ({ name, created_at, gsd_m }) =>
      createAnnotated(name, [createTime(created_at), gsd_m && `, ${formatResolution(gsd_m)}`]),
  ],
  ["Images", describeSplits],
  ["Crowns", createCrownsCell],
  ["Check", createStateBadge],
];

/** @type {Column<Api.RunResponse>[]} */
const RUN_COLUMNS = [
  [
    "Run",
    (run) =>
      createAnnotated(h("a", { href: `#/training/${run.id}` }, run.model ?? run.name), `${run.hyperparameters.arch}`),
  ],
  ["Dataset", (run) => run.dataset_name],
  ["Started", (run) => createTime(run.created_at)],
  ["State", createStateBadge],
  ["Best mAP50", formatBestScore, "number"],
];

/** @param {AbortSignal} signal @param {(dataset: Api.DatasetResponse) => unknown} onUploaded */
function createDatasetForm(signal, onUploaded) {
  /** @param {FormValues} values @param {HTMLFormElement} form */
  async function uploadDataset({ file, gsd_cm }, form) {
    const request = { body: toFormData(file), query: { gsd_m: toMetres(gsd_cm) } };
    const sendFile = (/** @type {UploadControl} */ control) => callApi("POST", "datasets", { ...request, ...control });
    const dataset = await trackUpload(file.name, signal, sendFile, ({ name }) => `The dataset ${name} is uploaded.`);
    form.reset();
    if (dataset) await onUploaded(dataset);
  }
  const fileHint = "A zip of images with YOLO, Pascal VOC or COCO labels. It is split for you if need be.";
  const gsdHint = "Give it if the images do not: the model then suits any flying height.";
  const fields = [
    createField("Dataset file", createInput("file", { type: "file", required: true, accept: ".zip" }), fileHint),
    createParameterField("gsd_m", createNumberInput("gsd_cm", { min: 0.01, max: 10000 }), gsdHint),
  ];
  return createForm("Upload dataset", uploadDataset, h("div.fields", fields));
}

/** @param {HTMLSelectElement} datasetSelect @param {HTMLSelectElement} startSelect @param {() => unknown} refresh */
function createRunForm(datasetSelect, startSelect, refresh) {
  /** @param {FormValues} values @param {HTMLFormElement} form */
  async function startRun(values, form) {
    await refresh(); // the dataset or the start model may have been deleted since the last poll
    if (!validateForm(form)) return;
    // The service would start from random weights instead.
    if (!values.start_from && !values.arch.startsWith("yolov8n"))
      throw new Error("`start_from` is a YOLOv8n, so it cannot start this network. Change it, or `arch`.");
    for (const [name] of HYPERPARAMETERS) values[name] &&= Number(values[name]);
    if (values.start_from === FROM_SCRATCH) Object.assign(values, { start_from: null, from_scratch: true });
    location.hash = `#/training/${(await postJson("runs", values)).id}`;
  }
  const fields = [
    createParameterField("name", createModelNameInput(true), "The run makes its next version."),
    createParameterField("dataset", datasetSelect),
    createParameterField("arch", createSelect("arch", ARCHITECTURES)),
    createParameterField("start_from", startSelect, START_HINT),
    createParameterField("recipe", createSelect("recipe", RECIPES)),
  ];
  const hyperparameterFields = HYPERPARAMETERS.map(([name, limits, hint]) =>
    createParameterField(name, createNumberInput(name, { placeholder: "the recipe's", ...limits }), hint),
  );
  const details = h("details", h("summary", "Hyperparameters"), h("div.fields", hyperparameterFields));
  return createForm("Start training", startRun, h("div.fields", fields), details);
}
