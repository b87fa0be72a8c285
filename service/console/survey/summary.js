// Renders a result's summary as warnings, tables and download links.

import {
  createAnnotated,
  createButton,
  createCard,
  createFactList,
  createMessageList,
  createSwatch,
  createTable,
  createWarnings,
} from "../components.js";
import { h } from "../dom.js";
import {
  formatBounds,
  formatCount,
  formatNumber,
  formatPercent,
  formatRange,
  formatResolution,
  formatSignificant,
} from "../format.js";
import { findParameters, substituteLabels } from "../labels.js";
import { createDownloadLink } from "../transfers.js";
import { openReportDialog } from "./report.js";

const GSD_SOURCES = { geotiff: "from the file", drone: "from the drone's height", option: "as you gave it" };

/** @param {Api.Interval | null} estimate */
export function createEstimateCell(estimate, fallback = "–") {
  return estimate ? createAnnotated(formatNumber(estimate.count), formatRange(estimate)) : fallback;
}

/** @param {{plausible_range: Api.PlausibleRange | null}} row */
export const formatPlausibleRange = ({ plausible_range: range }) => (range ? formatRange(range) : "–");

/** @param {Api.Summary} summary */
export function createNotices({ warnings: setWarnings, result, failures }) {
  const warnings = [...setWarnings, ...result.warnings];
  const namesParameter = warnings.some((warning) => findParameters(warning).length > 0);
  const hint = namesParameter && h("small", "To set one of these, start a new survey and open “More options”.");
  const failureList = [
    h("summary", `Not counted: ${formatCount(failures.length, "image")}`),
    createMessageList(failures.map(({ file, error }) => `${file}: ${error}`)),
  ];
  return [
    createWarnings("Read this before you use the count", warnings, hint),
    failures.length > 0 && h("details.notice.error", { open: failures.length < 4 }, failureList),
  ];
}

/** A plot's or a species' estimated count, with its interval if it has one.
 * @param {{estimate: Api.Interval | null, estimated_count: number | null}} figures */
export function createEstimatedCountCell({ estimate, estimated_count }) {
  return createEstimateCell(estimate, formatNumber(estimated_count));
}

/** @param {Api.Figures} result @param {Api.SpeciesColour[]} palette @param {boolean} isSet */
export function createCounts(result, palette, isSet) {
  const { inventory, image, estimate, plausible_range: range } = result;
  const about = image.estimated ? "about " : "";
  const density = image.area_ha
    ? `${about}${formatSignificant(inventory.trees_per_ha)} per ha, on ${about}${formatSignificant(inventory.scope.area_ha)} ha`
    : image.area_range_ha
      ? `${formatBounds(inventory.trees_per_ha_range)} per ha, on ${formatBounds(image.area_range_ha)} ha`
      : "The area is unknown.";
  const rows = Object.entries(inventory.species).map(([name, row]) => {
    return { ...row, name, colour: palette.find((species) => species.name === name)?.colour };
  });
  /** @type {Column<(typeof rows)[number]>[]} */
  const columns = [
    ["Species", (row) => h("div.species", createSwatch(row.colour), row.name)],
    estimate && ["Estimate", createEstimatedCountCell, "number"],
    [estimate ? "Listed" : "Trees", (row) => formatNumber(row.count), "number"],
    !estimate && ["Share", (row) => formatPercent(row.share), "number"],
    inventory.crown_m && ["Crown", (row) => (row.crown_m ? `${formatNumber(row.crown_m.mean, 1)} m` : "–"), "number"],
  ];
  const { count } = estimate ?? result;
  const total = h(
    "p.total",
    h("strong", formatNumber(count)),
    count === 1 ? " tree" : " trees",
    isSet && " in this image",
    estimate ? `, ${formatRange(estimate)}` : [" ", h("span.badge.warning", "unchecked")],
    h("br"),
    density,
    inventory.scope.within_plots && " in the plots",
    estimate && `; ${formatNumber(inventory.scope.count)} listed`,
    h("small", result.basis),
    range && h("small", `Plausible range: ${formatRange(range)} trees. To narrow it, check a sample.`),
  );
  return [total, createTable("Trees by species", columns, rows)];
}

/** @param {Api.SizeClass} sizeClass */
function formatSizeClass({ min_m2, max_m2, count }) {
  return h("div", `${max_m2 ? `${min_m2} to ${max_m2}` : `over ${min_m2}`} m²: ${formatNumber(count)}`);
}

/** @param {Api.Stocking} gaps */
function listStockingFacts({ pattern, spacing_m, row_spacing_m, count, uncertain, stocked_share, reason }) {
  if (!pattern) return [["Gaps", substituteLabels(reason)]];
  const rowSpacing = pattern === "rows" ? ` in rows ${formatSignificant(row_spacing_m)} m apart` : "";
  const gapCounts = `${formatNumber(count)} (red rings), ${formatNumber(uncertain)} uncertain (dashed)`;
  return [
    ["Planting", `${pattern}, ${formatSignificant(spacing_m)} m apart${rowSpacing}`],
    ["Gaps", createAnnotated(gapCounts, reason)],
    ["Stocked", formatPercent(stocked_share, 1)],
  ];
}

/** @param {Api.Figures} result */
export function createImageFacts({
  image,
  model,
  inventory: { height_m: height, gaps, canopy_cover, vigour, size_classes },
}) {
  return createFactList([
    ["Height", height && `${formatNumber(height.mean, 1)} m on average, top height ${formatNumber(height.top, 1)} m`],
    ["Canopy cover", vigour && formatPercent(canopy_cover)],
    ["Crown areas", size_classes?.filter(({ count }) => count).map(formatSizeClass)],
    ["Vigour", vigour && `mean ${vigour.index} ${formatNumber(vigour.mean_index, 2)}`],
    ["Weak trees", vigour && `${formatNumber(vigour.small)} small, ${formatNumber(vigour.pale)} pale (orange dots)`],
    ...(gaps ? listStockingFacts(gaps) : []),
    ["Model", `${model.name}@${model.version}`],
    ["Resolution", image.gsd_m ? `${formatResolution(image.gsd_m)}, ${GSD_SOURCES[image.gsd_source]}` : "unknown"],
    ["Size", `${formatNumber(image.width)} × ${formatNumber(image.height)} px`],
  ]);
}

/** @param {Api.Job} job @param {Api.Summary} summary @param {boolean} isSet */
export function createDownloads(job, { confidence, image, images, result }, isSet) {
  /** @param {string} title @param {string} fileType @param {string} format */
  function createLink(title, fileType, format, singleImage = false) {
    const note = isSet ? `${fileType}, ${singleImage ? "this image" : "all"}` : fileType;
    const isDefault = isSet && confidence.used === confidence.job; // each image then keeps its own threshold
    const query = {
      format,
      confidence: isDefault ? null : confidence.used,
      image: isSet && singleImage ? image : null,
    };
    return createDownloadLink([title, h("small", note)], `jobs/${job.id}/result`, query);
  }
  const isMapped = images.find((row) => row.image === image).mapped;
  const someUnmapped = images.some((row) => !row.mapped);
  const links = [
    createButton(["Report", h("small", isSet ? "HTML, this image" : "HTML")], () =>
      openReportDialog(job, { confidence: confidence.used, image: isSet ? image : null }),
    ),
    createLink("Tree list", "CSV", "csv"),
    result.plots && createLink("Plot table", "CSV", "plots_csv"),
    isMapped && createLink("Map layers", "GeoPackage", "gpkg", someUnmapped),
    isMapped && createLink("Map points", "GeoJSON", "geojson", someUnmapped),
    isMapped && createLink("Warehouse table", "GeoParquet", "parquet", someUnmapped),
    isMapped && createLink("Indexed points", "FlatGeobuf", "fgb", someUnmapped),
    isMapped && createLink("Google Earth", "KMZ", "kmz", someUnmapped),
    createLink("Picture", "JPEG", "jpeg", true),
    createLink("Everything", "JSON", "json"),
  ];
  const note = !isMapped && h("small", "There are no map files, because this image has no coordinates.");
  return [h("h2", "Download"), h("div.downloads", links), note];
}

/** @param {Api.Summary} summary @param {(image: number) => void} openImage */
export function createImageTable({ images, image: currentImage }, openImage) {
  /** @param {Api.ImageCounts} row */
  function createNameCell({ image, file, warnings }) {
    const name =
      image === currentImage ? h("strong", file) : createButton(file, () => openImage(image), { class: "link" });
    return createAnnotated(name, warnings > 0 && formatCount(warnings, "warning"));
  }
  /** @type {Column<Api.ImageCounts>[]} */
  const columns = [
    ["Image", createNameCell],
    ["All trees", (row) => formatNumber(row.count), "number"],
    ["Plausible range", formatPlausibleRange, "number"],
    ["Estimate", (row) => createEstimateCell(row.estimate, "unchecked"), "number"],
  ];
  for (const name of Object.keys(images[0].counts))
    columns.push([name, (row) => formatNumber(row.counts[name]), "number"]);
  const note =
    "There is no total: photos overlap, so a sum would count many trees twice. " +
    "For a total, survey them again with “Count as one site”, or as an orthomosaic.";
  return createCard("Images", h("p.muted", note), createTable("Images", columns, images));
}
