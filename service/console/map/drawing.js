// Draws trees, gaps, plots and a patch's outline, in screen pixels.

import { buildPath } from "./crowns.js";

/** @import { Crowns } from "./crowns.js" */
/** @typedef {CanvasRenderingContext2D} Context */

const MIN_BOX_PX = 5; // a narrower box is drawn as a dot
const MIN_CROWDED_BOX_PX = 12; // the same for a crowded view, in which small boxes would hide the image
const MIN_LABELLED_BOX_PX = 46;
const MAX_DETAILED_TREES = 2500; // with more in view, boxes have no halo and no label

/**
 * Draws the trees at `indexes`. While `editing`, each has a dot to click in place of its confidence.
 * @param {Context} context @param {Crowns} crowns @param {number[]} indexes @param {Transform} transform
 * @param {boolean} editing
 */
export function drawCrowns(context, crowns, indexes, transform, editing) {
  const { boxes, species, labels, plots, outline } = crowns.layers;
  const { scale, x, y } = transform;
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  context.font = "600 11px system-ui, sans-serif";
  const detailed = indexes.length <= MAX_DETAILED_TREES;
  for (const [label, group] of Map.groupBy(indexes, (index) => labels[index])) {
    const { colour } = species[label];
    context.fillStyle = context.strokeStyle = colour;
    for (const index of group) {
      const [left, top] = [boxes[4 * index] * scale + x, boxes[4 * index + 1] * scale + y];
      const [width, height] = [boxes[4 * index + 2] * scale + x - left, boxes[4 * index + 3] * scale + y - top];
      const added = boxes[4 * index] === boxes[4 * index + 2];
      if (detailed && (editing || added)) {
        drawDot(context, colour, [left + width / 2, top + height / 2], editing ? 5 : 3, added);
        context.lineWidth = 1;
        context.strokeRect(left, top, width, height);
      } else if (width < (detailed ? MIN_BOX_PX : MIN_CROWDED_BOX_PX)) {
        context.fillRect(left + width / 2 - 1, top + height / 2 - 1, 2, 2);
      } else if (!detailed || width < 4 * MIN_BOX_PX) {
        context.lineWidth = 1;
        context.strokeRect(left, top, width, height);
      } else {
        strokeWithHalo(context, colour, () => context.strokeRect(left, top, width, height));
        const confidence = width >= MIN_LABELLED_BOX_PX && crowns.formatConfidence(index);
        if (confidence) drawLabel(context, confidence, [left - 1, top - 1], colour, "#000");
      }
    }
  }
  context.fillStyle = "#ff9100";
  for (const index of editing ? [] : indexes.filter((index) => crowns.layers.weaknesses?.[index])) {
    const [centreX, centreY] = crowns.getState(index).centre;
    drawDot(context, "#ff9100", [centreX * scale + x, centreY * scale + y], detailed ? 5 : 2.5, false);
  }
  for (const gap of crowns.gaps) drawGap(context, gap, transform, detailed ? 7 : 2.5);
  for (const { rings } of plots) strokeWithHalo(context, "#fff", () => context.stroke(buildPath(rings, transform)));
  for (const plot of plots) drawPlotName(context, plot, transform);
  if (outline) drawPatchOutline(context, buildPath(outline.flat(), transform));
}

/**
 * Strokes over a wider dark line, so that it is visible on bright ground. `scale` is the context's own scale.
 * @param {Context} context @param {string} colour @param {() => void} stroke
 */
export function strokeWithHalo(context, colour, stroke, scale = 1) {
  [context.strokeStyle, context.lineWidth] = ["#0009", 3.5 / scale];
  stroke();
  [context.strokeStyle, context.lineWidth] = [colour, 1.75 / scale];
  stroke();
}

/** @type {(context: Context, colour: string, centre: Point, radius: number, whiteRim: boolean) => void} */
function drawDot(context, colour, [x, y], radius, whiteRim) {
  context.beginPath();
  context.arc(x, y, radius, 0, 2 * Math.PI);
  context.fill();
  [context.strokeStyle, context.lineWidth] = whiteRim ? ["#fff", radius / 2] : ["#000", 1.5];
  context.stroke();
  context.strokeStyle = colour;
}

/** @param {Context} context @param {Api.Gap} gap @param {Transform} transform @param {number} radius */
function drawGap(context, gap, { scale, x, y }, radius) {
  context.beginPath();
  context.arc(gap.x * scale + x, gap.y * scale + y, radius, 0, 2 * Math.PI);
  context.setLineDash(gap.uncertain ? [3, 3] : []);
  strokeWithHalo(context, "#ff4d3d", () => context.stroke());
  context.setLineDash([]);
}

/** Also shades everything outside the outline. @param {Context} context @param {Path2D} outline */
function drawPatchOutline(context, outline) {
  const exterior = new Path2D(outline);
  exterior.rect(0, 0, context.canvas.width / devicePixelRatio, context.canvas.height / devicePixelRatio);
  context.fillStyle = "#0006";
  context.fill(exterior, "evenodd");
  strokeWithHalo(context, "#fff", () => context.stroke(outline));
}

/** @type {(context: Context, text: string, corner: Point, background: string, foreground: string) => void} */
function drawLabel(context, text, [left, top], background, foreground) {
  context.fillStyle = background;
  context.fillRect(left, top, context.measureText(text).width + 6, 15);
  context.fillStyle = foreground;
  context.fillText(text, left + 3, top + 11.5);
  context.fillStyle = background;
}

/**
 * Draws the name only if it fits in the plot's largest inscribed circle, so that it never covers a neighbour.
 * @param {Context} context @param {Api.PlotOutline} plot @param {Transform} transform
 */
function drawPlotName(context, { name, label, label_radius: radius }, { scale, x, y }) {
  const width = context.measureText(name).width + 6;
  const corner = [label[0] * scale + x - width / 2, label[1] * scale + y - 7];
  if (width < 2 * radius * scale) drawLabel(context, name, corner, "#000c", "#fff");
}
