// The form label of each API parameter. The service's messages quote parameter names in backticks.

/** @type {Record<string, string>} */
export const LABELS = {
  gsd_m: "Ground resolution, cm per pixel",
  crown_px: "Crown width, px",
  heading_deg: "Heading, degrees",
  canopy_height_m: "Canopy height, m",
  confidence: "Confidence",
  scale: "Scale",
  bands: "Bands",
  as_one: "Count as one site",
  heights: "Canopy height model",
  min_height_m: "Minimum height, m",
  heights_unit: "Unit of heights",
  vigour: "Measure size and vigour in photos",
  gaps: "Find missing trees",
  row_spacing_m: "Row spacing, m",
  tree_spacing_m: "Tree spacing, m",
  plots: "Plots",
  within_plots: "Count only the plots",
  precision_percent: "Precision, %",
  model: "Model",
  name: "Model name",
  dataset: "Dataset",
  arch: "Network",
  start_from: "Start from",
  weights: "Start from",
  recipe: "Recipe",
  epochs: "Epochs",
  imgsz: "Tile size, px",
  batch: "Batch size",
  lr: "Learning rate",
  validations: "Validations",
  seed: "Seed",
  any_species: "Ignore species names",
};

/** Returns the parameters that `message` quotes and `labels` has, in the message's order. @param {string} message */
export function findParameters(message, labels = LABELS) {
  return message.split("`").filter((text, index) => index % 2 && Object.hasOwn(labels, text));
}

/** Replaces each quoted parameter with its label, less any unit or remark. @param {string} message */
export function substituteLabels(message, labels = LABELS) {
  let text = message;
  for (const name of findParameters(message, labels))
    text = text.replaceAll(`\`${name}\``, `“${labels[name].split(/,| \(/)[0]}”`);
  return text;
}
