// A line chart over epochs.

import { createSwatch } from "../components.js";
import { h } from "../dom.js";

// Okabe and Ito's palette, whose colours colour-blind readers can distinguish.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"];
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [440, 240, 44, 426, 10, 204];
const MAX_MARKERS = 30;

/** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} text @param {number} x @param {number} y */
const createText = (text, x, y, anchor = "middle") => createSvg("text", { x, y, "text-anchor": anchor }, text);

/** Returns ticks from 0 to `max` or just beyond, in steps of 1, 2 or 5 times a power of ten. @param {number} max */
export function computeTicks(max) {
  const unit = 10 ** Math.floor(Math.log10(max / 5));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((candidate) => max / candidate <= 5);
  return Array.from({ length: Math.ceil(max / step - 1e-9) + 1 }, (_, index) => Number((index * step).toPrecision(6)));
}

/**
 * Each point is [epoch, value]. `maxValue` defaults to the largest value.
 * @param {string} label @param {{name: string, points: Point[]}[]} series @param {number} epochCount
 * @param {(value: number) => string} formatValue @param {number} [maxValue]
 */
export function createChart(label, series, epochCount, formatValue, maxValue) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  const valueTicks = computeTicks(maxValue ?? Math.max(1e-6, ...values));
  const epochTicks = computeTicks(epochCount).filter((epoch) => Number.isInteger(epoch) && epoch <= epochCount);
  const toX = (/** @type {number} */ epoch) => LEFT + ((RIGHT - LEFT) * epoch) / epochCount;
  const toY = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / valueTicks.at(-1);
  const svg = createSvg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${label} by epoch` });
  for (const value of valueTicks) {
    svg.append(createSvg("line", { x1: LEFT, x2: RIGHT, y1: toY(value), y2: toY(value) }));
    svg.append(createText(formatValue(value), LEFT - 6, toY(value) + 4, "end"));
  }
  for (const epoch of epochTicks) svg.append(createText(String(epoch), toX(epoch), BOTTOM + 16));
  svg.append(createText("Epoch", (LEFT + RIGHT) / 2, HEIGHT - 4));
  const legend = series.map(({ name, points }, index) => {
    const colour = COLOURS[index % COLOURS.length];
    const positions = points.map(([epoch, value]) => [toX(epoch), toY(value)]);
    svg.append(createSvg("polyline", { points: positions.join(" "), stroke: colour }));
    for (const [cx, cy] of positions.length > MAX_MARKERS ? positions.slice(-1) : positions)
      svg.append(createSvg("circle", { cx, cy, r: 3, fill: colour }));
    return h("span", createSwatch(colour), name, points.length > 0 && ` ${formatValue(points.at(-1)[1])}`);
  });
  return h("figure.chart", svg, h("figcaption.row", legend));
}
