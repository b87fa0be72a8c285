// A finished survey. The service computes every figure and download at one threshold; the browser only draws.

import { callApi, getJson } from "../api.js";
import { createButton, createCard, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { createField, createSelect } from "../forms.js";
import { Crowns } from "../map/crowns.js";
import { ImagePyramid } from "../map/images.js";
import { Viewer } from "../map/viewer.js";
import { createAdaptationPanel, createAdaptedModelLinks } from "../review/adaptation.js";
import { createEditor } from "../review/editor.js";
import { openPlanDialog } from "../review/planning.js";
import { waitForSaves } from "../review/save-queue.js";
import { createSpeciesPanel } from "../review/species.js";
import { addReturnListener, buildLink } from "../route.js";
import { openComparisonDialog } from "./comparison.js";
import { createPlotButtons, createPlotTable } from "./plots.js";
import { createCounts, createDownloads, createImageFacts, createImageTable, createNotices } from "./summary.js";

const HINT = "Check the boxes: a model can miss trees. Drag to move, scroll or pinch to zoom.";
const NO_IMAGE = "This survey did not keep its image, so it cannot be checked. Survey the image again.";

/** @param {HTMLElement} root @param {Api.Job} job @param {PageContext} context */
export async function renderResult(root, job, context) {
  const { query, signal } = context;
  const getImagePath = (/** @type {number} */ image) => `jobs/${job.id}/images/${image}`;
  const isSet = job.images > 1 && !job.as_one;
  /** @type {Api.Summary} */
  let summary = await getJson(`jobs/${job.id}/summary`, { confidence: query.confidence, image: query.image });
  /** @type {Api.Layers} */
  let layers = await getJson(`${getImagePath(summary.image)}/layers`);
  /** A null confidence selects each image's own, which can differ within a set. */
  const getShownView = ({ confidence, image } = summary) => ({
    confidence: confidence.used === confidence.job ? null : confidence.used,
    image,
  });
  /** What the controls select. `summary` lags behind it while a request is in flight. */
  let requested = getShownView();
  /** @type {Promise<void> | null} */
  let loading = null;
  /** Set while trees are being corrected. @type {ReturnType<typeof createEditor> & {controller: AbortController}} */
  let editor = null;

  const viewer = new Viewer(signal);
  const [notices, actions, editorPanel, downloads, facts, tables] = Array.from({ length: 6 }, () => h("div.stack"));
  const counts = h("div.stack", { "aria-live": "polite" });
  const slider = createConfidenceSlider(summary.confidence.least, (confidence) => requestView({ confidence }));
  const imageOptions = summary.images.map(({ image, file }) => [String(image), file]);
  const imageSelect = createSelect("image", imageOptions, {
    onchange: ({ target }) => openImage(Number(target.value)),
  });
  const adaptation = createAdaptationPanel(job, context);
  const species = createSpeciesPanel(job, () => reloadResult(), signal);

  function renderImage() {
    const imagery = new ImagePyramid(`${getImagePath(summary.image)}/picture`, layers, (tile) =>
      viewer.watchTile(tile),
    );
    viewer.showImage([0, 0, layers.width, layers.height], imagery, new Crowns(layers));
  }

  function renderControls() {
    imageSelect.value = String(requested.image);
    slider.setValue(requested.confidence, summary.confidence.job);
    slider.element.hidden = Boolean(editor);
    viewer.crowns.threshold = requested.confidence ?? summary.confidence.job;
    viewer.redrawCrowns();
  }

  function renderSummary() {
    const { image, images, result } = summary;
    context.updateQuery({ confidence: getShownView().confidence, image: isSet && image });
    viewer.crowns.gaps = summary.gaps ?? [];
    renderControls();
    const href = buildLink(`surveys/${job.id}`, { view: "check", image: isSet && image });
    const checkLink = h("a.button.primary", { href }, result.estimate ? "Check more" : "Check a sample");
    const planChecks = () => openPlanDialog(getImagePath(image), result, () => location.assign(href));
    const compareButton = !isSet && images[0].mapped && createButton("Compare", () => openComparisonDialog(job));
    const editButton = editor
      ? createButton("Stop correcting", reloadResult)
      : createButton("Correct trees", openEditor);
    setChildren(
      actions,
      h(
        "div.downloads",
        job.has_images && [checkLink, createButton("Plan the checks", planChecks)],
        editButton,
        compareButton,
      ),
      !job.has_images && h("small", NO_IMAGE),
    );
    setChildren(notices, createNotices(summary));
    setChildren(counts, createCounts(result, layers.species, isSet));
    setChildren(downloads, createDownloads(job, summary, isSet));
    setChildren(facts, createImageFacts(result));
    if (job.has_images) species.showSummary(summary);
    const plotCard =
      images.some(({ mapped }) => mapped) &&
      createCard("Plots", result.plots && createPlotTable(result), createPlotButtons(result, savePlots));
    setChildren(tables, plotCard, isSet && createImageTable(summary, scrollToImage));
  }

  /** While `summary` lags behind `requested`, it is dimmed and downloads are disabled. @param {boolean} isStale */
  function setStale(isStale) {
    downloads.inert = isStale;
    for (const element of [counts, downloads, tables]) element.ariaBusy = String(isStale);
  }

  /** @param {Partial<typeof requested>} change */
  function requestView(change = {}) {
    requested = { ...requested, ...change };
    renderControls();
    loading ??= loadRequestedView().finally(() => (loading = null));
    return loading;
  }

  /** Fetches `layers` again for another image, or for another revision unless the editor is maintaining them. */
  async function loadRequestedView() {
    setStale(true);
    try {
      for (let loaded; loaded !== requested;) {
        loaded = requested;
        const newSummary = await getJson(`jobs/${job.id}/summary`, loaded);
        const imageChanged = newSummary.image !== summary.image;
        const layersOutdated = imageChanged || (!editor && newSummary.revision !== layers.revision);
        if (layersOutdated) layers = await getJson(`${getImagePath(loaded.image)}/layers`);
        summary = newSummary;
        if (imageChanged) renderImage();
        else if (layersOutdated) viewer.setCrowns(new Crowns(layers));
        renderSummary();
      }
    } catch (error) {
      if (error.status === 404) return context.showError(new Error("This has been deleted."));
      showToast(error.message, "error");
      requested = getShownView();
      renderControls();
    }
    setStale(false);
  }

  /** Corrections are made at the job's own confidence, at which its patches are checked too. */
  async function openEditor() {
    await requestView({ confidence: null });
    const path = getImagePath(summary.image);
    const review = await getJson(`${path}/review`);
    async function fetchTrees() {
      layers = await getJson(`${path}/layers`);
      return { crowns: new Crowns(layers), revision: layers.revision };
    }
    const controller = new AbortController();
    const hooks = { fetchTrees, onReview: requestView };
    editor = { ...createEditor(path, viewer, review, hooks, AbortSignal.any([signal, controller.signal])), controller };
    editor.resetState(layers.revision);
    setChildren(editorPanel, editor.element);
    renderSummary();
    viewer.focusCanvas();
  }

  /** Waits for queued edits first, because they belong to the image that is shown. */
  async function closeEditor() {
    await waitForSaves();
    editor?.controller.abort();
    editor = null;
    setChildren(editorPanel);
  }

  async function refreshIfChanged() {
    const { revision } = await getJson(`jobs/${job.id}`);
    if (revision !== summary.revision && !document.querySelector("dialog")) await requestView();
  }

  const reloadResult = () => openImage(requested.image);

  /**
   * A stale revision is retried only if the plots are still those shown.
   * @param {string} method @param {FormData} [body]
   */
  async function savePlots(method, body) {
    const shownPlots = JSON.stringify(layers.plots);
    try {
      await callApi(method, `jobs/${job.id}/plots`, { query: { revision: summary.revision }, body });
      return await reloadResult();
    } catch (error) {
      const { revision } = summary;
      await reloadResult();
      if (error.type !== "stale" || summary.revision === revision) throw error;
    }
    // In a set, `layers` holds only the plots of one image.
    if (isSet || JSON.stringify(layers.plots) !== shownPlots)
      throw new Error("Nothing was changed, because the survey has just been changed elsewhere. Go back to see how.");
    await savePlots(method, body);
  }

  /** @param {number} image */
  async function openImage(image) {
    await closeEditor();
    await requestView({ image });
  }

  /** @param {number} image */
  function scrollToImage(image) {
    openImage(image);
    viewer.element.scrollIntoView({ block: "center" });
  }

  const sidebarItems = [isSet && createField("Image", imageSelect), counts, actions, editorPanel, slider.element];
  const sidebar = h("section.card", { "aria-label": "Counts" }, sidebarItems, facts, downloads);
  const modelLinks = job.adapted_from && createAdaptedModelLinks(job);
  const modelCard = createCard("Fit the model to this site", modelLinks, adaptation.element);
  setChildren(root, notices, h("div.result", viewer.element, sidebar), species.element, tables, modelCard);
  renderImage();
  renderSummary();
  viewer.setCaption(HINT);
  addReturnListener(() => editor || refreshIfChanged().catch(() => {}), signal);
  await adaptation.refresh();
}

/** @param {number} minConfidence @param {(confidence: number | null) => void} onChange Null is the survey's own. */
function createConfidenceSlider(minConfidence, onChange) {
  const readout = h("span");
  const slider = h("input", { type: "range", min: Math.ceil(minConfidence * 100) / 100, max: 1, step: 0.01 });
  slider.oninput = () => onChange(slider.valueAsNumber);
  const resetButton = createButton("Reset", () => onChange(null));
  const element = createField(["Confidence: ", readout], slider, "Lowering it adds real trees and false ones.");
  element.classList.add("threshold");
  element.prepend(h("div.row.spread", element.firstChild, resetButton));
  /** @param {number | null} confidence @param {number} jobConfidence */
  function setValue(confidence, jobConfidence) {
    slider.valueAsNumber = confidence ?? jobConfidence;
    setChildren(readout, confidence ?? jobConfidence);
    resetButton.style.visibility = confidence === null ? "hidden" : "visible";
  }
  return { element, setValue };
}
