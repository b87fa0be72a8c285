// A result's plots: their table, and the buttons that replace them without a new upload of the image.

import { toFormData } from "../api.js";
import { createButton, createTable } from "../components.js";
import { h } from "../dom.js";
import { formatBounds, formatNumber, formatPercent, formatSignificant } from "../format.js";
import { createField, createInput, openDialog } from "../forms.js";
import { substituteLabels } from "../labels.js";
import { PLOT_FILE_HINT, PLOT_FILE_TYPES, validatePlotFile } from "./files.js";
import { createEstimatedCountCell, formatPlausibleRange } from "./summary.js";

/** @param {Api.PlotInventory} plot */
const isPartial = (plot) => plot.imaged_share < 0.995;

/** A plot outside the image has null counts, which are shown as dashes. @param {Api.Figures} result */
export function createPlotTable({ plots, plots_note: plotsNote, counts, inventory, basis }) {
  const isEstimated = plots.some((plot) => plot.estimated_count !== null);
  const isChecked = plots.some((plot) => plot.checked_patches > 0);
  /** @type {Column<Api.PlotInventory>[]} */
  const columns = [
    ["Plot", (plot) => plot.name],
    isEstimated && ["Estimate", createEstimatedCountCell, "number"],
    isChecked && ["Patches", (plot) => formatNumber(plot.checked_patches), "number"],
    [isEstimated ? "Listed" : "All trees", (plot) => formatNumber(plot.count), "number"],
    plots.some((plot) => plot.plausible_range) && ["Plausible range", formatPlausibleRange, "number"],
    ["Per ha", (plot) => formatBounds(plot.trees_per_ha_range) ?? formatSignificant(plot.trees_per_ha), "number"],
    [
      "Imaged",
      (plot) => (isPartial(plot) ? h("span.badge.warning", formatPercent(plot.imaged_share)) : "100%"),
      "number",
    ],
    ["Area, ha", (plot) => formatSignificant(plot.area_ha), "number"],
    ["Mean crown, m", (plot) => formatNumber(plot.crown_m?.mean, 1), "number"],
    inventory.vigour && ["Cover", (plot) => formatPercent(plot.canopy_cover), "number"],
    inventory.vigour && ["Small", (plot) => formatNumber(plot.vigour?.small), "number"],
    inventory.vigour && ["Pale", (plot) => formatNumber(plot.vigour?.pale), "number"],
    inventory.height_m && ["Mean height, m", (plot) => formatNumber(plot.height_m?.mean, 1), "number"],
    inventory.vigour && ["Cover", (plot) => formatPercent(plot.canopy_cover), "number"],
    inventory.vigour && ["Small", (plot) => formatNumber(plot.vigour?.small), "number"],
    inventory.vigour && ["Pale", (plot) => formatNumber(plot.vigour?.pale), "number"],
    inventory.height_m && ["Top height, m", (plot) => formatNumber(plot.height_m?.top, 1), "number"],
    inventory.gaps && [
      "Gaps",
      (plot) => h("span", { title: substituteLabels(plot.gaps?.reason ?? "") }, formatNumber(plot.gaps?.count)),
      "number",
    ],
    inventory.gaps && ["Stocked", (plot) => formatPercent(plot.gaps?.stocked_share, 1), "number"],
  ];
  for (const name of Object.keys(counts)) {
    if (isEstimated) columns.push([name, (plot) => createEstimatedCountCell(plot.species[name]), "number"]);
    else columns.push([name, (plot) => formatNumber(plot.counts[name]), "number"]);
  }
  return [
    createTable("Plots", columns, plots),
    h("small", isEstimated ? `The small figures are 95% intervals. ${plotsNote ?? ""}` : basis),
  ];
}

/** @param {Api.Figures} result @param {(method: string, body?: FormData) => Promise<void>} savePlots */
export function createPlotButtons(result, savePlots) {
  /** @param {FormValues} values */
  async function replacePlots({ file }) {
    const reason = await validatePlotFile(file);
    if (reason) throw new Error(`${file.name}: ${reason}`);
    await savePlots("PUT", toFormData(file));
  }
  const note = h(
    "p",
    "Your corrections are kept. If the plots take in new ground, check more patches for an estimate.",
  );
  const title = result.plots ? "Change the plots" : "Add plots";
  function promptForFile() {
    const input = createInput("file", { type: "file", required: true, accept: PLOT_FILE_TYPES });
    openDialog(title, "Use these plots", replacePlots, createField("File of plots", input, PLOT_FILE_HINT), note);
  }
  const confirmRemoval = () => openDialog("Remove the plots?", "Yes, remove them", () => savePlots("DELETE"), note);
  const removeButton = result.plots && createButton("Remove the plots", confirmRemoval);
  return h("div.row", createButton(title, promptForFile), removeButton);
}
