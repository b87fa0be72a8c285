// The drop zone of a new survey. Each file is classified as an image, the plots or the heights, or is rejected.

import { createButton, createMessageList } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatBytes, formatCount } from "../format.js";
import { inspectTiff } from "./tiff.js";

/** @typedef {{images: File[], plots?: File, heights?: File}} FileSelection */
/** @typedef {{name: string, reason: string}} Rejection */

const IMAGE_NAME = /\.(jpe?g|jfif|jp2|mpo|png|webp|bmp|tiff?)$/i;
export const PLOT_FILE_TYPES = ".geojson,.json,.gpkg,.kml,.kmz,.zip";
export const PLOT_FILE_HINT = "GeoJSON, a GeoPackage, KML or a zipped Shapefile.";
const SNIFF_BYTES = 1 << 20;
const NO_PLOTS = `It holds no plots. Outlines are ${PLOT_FILE_HINT}`;

/** Returns why `file` cannot be the plots, or null if it can. @param {File} file */
export async function validatePlotFile(file) {
  const { name } = file;
  if (/\.(geojson|gpkg|km[lz])$/i.test(name)) return null;
  if (/\.json$/i.test(name)) {
    const head = await file.slice(0, SNIFF_BYTES).text();
    return /"(Feature|FeatureCollection|(Multi)?Polygon)"/.test(head) ? null : NO_PLOTS;
  }
  // A zip lists its members at its end.
  if (/\.zip$/i.test(name)) return /\.(shp|kml)/i.test(await file.slice(-SNIFF_BYTES).text()) ? null : NO_PLOTS;
  if (/\.(shp|shx|dbf|cpg|sbn|sbx|qix)$/i.test(name))
    return "This is part of a Shapefile. Zip all of its parts, and drop the zip.";
  if (/\.(tfw|tifw|jgw|pgw|wld|aux\.xml)$/i.test(name))
    return "Coordinates beside an image are not read. Export it as a GeoTIFF, which holds them.";
  if (/\.prj$/i.test(name)) return "Zip it with its Shapefile. If it is an image's, export that as a GeoTIFF.";
  return IMAGE_NAME.test(name) ? NO_PLOTS : "It is neither an image nor a file of plots.";
}

/**
 * A single-band raster is a height model if it is floating point or comes with colour images. Otherwise it is an image.
 * @param {File[]} files @returns {Promise<FileSelection & {rejections: Rejection[]}>}
 */
export async function classifyFiles(files) {
  const rasters = files.filter(({ name }) => IMAGE_NAME.test(name));
  const headers = await Promise.all(rasters.map(inspectTiff));
  const hasColour = headers.some((header) => !header?.isSingleBand);
  const heights = rasters.filter((_, index) => headers[index]?.isFloat || (hasColour && headers[index]?.isSingleBand));
  const [rejections, plots] = [/** @type {Rejection[]} */ ([]), /** @type {File[]} */ ([])];
  for (const file of files.filter(({ name }) => !IMAGE_NAME.test(name))) {
    const reason = await validatePlotFile(file);
    if (reason) rejections.push({ name: file.name, reason });
    else plots.push(file);
  }
  /** @param {File[]} candidates @param {string} reason */
  function selectOnly(candidates, reason) {
    if (candidates.length <= 1) return candidates[0];
    rejections.push(...candidates.map(({ name }) => ({ name, reason })));
  }
  return {
    images: rasters.filter((file) => !heights.includes(file)),
    plots: selectOnly(plots, "A survey takes one file of plots. Choose one, or merge them."),
    heights: selectOnly(heights, "These hold values, not colours. If one is the canopy height model, drop it alone."),
    rejections,
  };
}

/** @param {File[]} files */
export const sumBytes = (files) => files.reduce((sum, file) => sum + file.size, 0);
/** @param {File[]} images */
export const describeImages = (images) => (images.length > 1 ? formatCount(images.length, "image") : images[0]?.name);

/**
 * Returns the current `selection`, the drop zone's `element`, and two inputs that the caller places in the form.
 * @param {(selection: FileSelection) => void} onChange
 */
export function createFileChooser(onChange) {
  /** @type {FileSelection} */
  const selection = { images: [] };
  const [caption, detail, notices] = [h("strong"), h("span.muted"), h("div.stack")];
  const plotsInput = h("input", { type: "file", accept: PLOT_FILE_TYPES, "data-parameter": "plots" });
  const heightsInput = h("input", { type: "file", accept: ".tif,.tiff" });
  const imageInput = h("input", { type: "file", multiple: true, "aria-label": "Photos or a GeoTIFF" });
  const dropZone = h("div.drop", caption, detail, imageInput);
  plotsInput.onchange = async () => {
    const [plots] = plotsInput.files;
    const reason = plots && (await validatePlotFile(plots));
    updateSelection(reason ? {} : { plots }, reason ? [{ name: plots.name, reason }] : []);
  };
  heightsInput.onchange = () => updateSelection({ heights: heightsInput.files[0] });
  imageInput.onchange = () => addFiles([...imageInput.files]).then(() => (imageInput.value = ""));
  dropZone.ondragover = () => dropZone.classList.add("dragover");
  dropZone.ondragleave = () => dropZone.classList.remove("dragover");
  dropZone.ondrop = (event) => {
    event.preventDefault();
    dropZone.classList.remove("dragover");
    const entries = [...event.dataTransfer.items].map((item) => item.webkitGetAsEntry());
    const directories = entries.filter((entry) => entry?.isDirectory);
    const reason = "Open the folder, select its photos, and drop those.";
    const rejections = directories.map(({ name }) => ({ name, reason }));
    if (directories.length) updateSelection({}, rejections);
    else addFiles([...event.dataTransfer.files]);
  };

  /** @param {File[]} files */
  async function addFiles(files) {
    const { images, plots = selection.plots, heights = selection.heights, rejections } = await classifyFiles(files);
    updateSelection({ images: images.length ? images : selection.images, plots, heights }, rejections);
  }

  /**
   * Mirrors the file in its input, and returns a row that names it.
   * @param {"plots" | "heights"} role @param {string} label
   */
  function renderAttachment(role, label) {
    const [file, transfer] = [selection[role], new DataTransfer()];
    if (file) transfer.items.add(file);
    (role === "plots" ? plotsInput : heightsInput).files = transfer.files;
    const removeFile = () => updateSelection({ [role]: undefined });
    const removeButton = createButton("Remove", removeFile, { "aria-label": `Remove the ${role}` });
    return file && h("div.row", h("span", `${label}: ${file.name}`), removeButton);
  }

  /** @param {Partial<FileSelection>} change @param {Rejection[]} rejections */
  function updateSelection(change, rejections = []) {
    const { images } = Object.assign(selection, change);
    dropZone.classList.toggle("filled", images.length > 0);
    setChildren(caption, describeImages(images) ?? "Drop photos or a GeoTIFF here");
    const sizeText = `${formatBytes(sumBytes(images))}. Drop or choose again to replace.`;
    setChildren(detail, images.length ? sizeText : "or press to choose. JPEG, PNG, WebP or TIFF.");
    const messages = [...Map.groupBy(rejections, ({ reason }) => reason)].map(
      ([reason, group]) => `${group.map(({ name }) => name).join(", ")}: ${reason}`,
    );
    setChildren(
      notices,
      messages.length > 0 && h("div.notice", { role: "alert" }, h("strong", "Not used"), createMessageList(messages)),
      renderAttachment("plots", "Plots"),
      renderAttachment("heights", "Used for heights, and not counted"),
    );
    onChange(selection);
  }

  updateSelection({});
  return { selection, element: [dropZone, notices], plotsInput, heightsInput };
}
