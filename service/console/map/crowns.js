// One image's trees, stored as columns, with spatial queries and local edits. A tree is addressed by its row index.

import { getBoxAround, getDistance } from "./geometry.js";

const REMOVED = -1; // a confidence below every threshold
const CORE_FRACTION = 1 / 3; // of a crown's width: an editing click within this distance of its centre selects it
const READING_ROW_COUNT = 8;

export class Crowns {
  threshold = 0;
  /** @type {Api.Gap[]} */
  gaps = [];

  /**
   * A tree that a person has corrected or checked has a null confidence, and is listed at every threshold.
   * @param {Partial<Api.Layers & Pick<Api.PatchInView, "outline">>} layers
   */
  constructor(layers) {
    this.layers = layers;
  }

  /** @param {Api.PatchInView} patch @param {Api.SpeciesColour[]} species */
  static fromPatch({ trees, outline }, species) {
    return new Crowns({
      ids: trees.map((tree) => tree.id),
      boxes: trees.flatMap((tree) => tree.box),
      labels: trees.map((tree) => species.findIndex(({ name }) => name === tree.species)),
      confidences: trees.map((tree) => tree.confidence),
      crowns_m: trees.map((tree) => tree.crown_m),
      species: structuredClone(species),
      plots: [],
      outline,
    });
  }

  /** @param {number} index @returns {TreeState} */
  getState(index) {
    const { ids, boxes, species, labels } = this.layers;
    const [left, top, right, bottom] = boxes.slice(4 * index, 4 * index + 4);
    const [centre, size] = [
      [(left + right) / 2, (top + bottom) / 2],
      [right - left, bottom - top],
    ];
    return { id: ids[index], species: species[labels[index]].name, centre, size };
  }

  /** Updates or adds the tree `id`. A null `state` removes it. @param {number} id @param {TreeState} state */
  setState(id, state) {
    const { ids, boxes, confidences, labels, species } = this.layers;
    if (!ids.includes(id)) ids.push(id);
    const index = ids.indexOf(id);
    confidences[index] = state ? null : REMOVED;
    if (!state) return;
    const [[x, y], [width, height]] = [state.centre, state.size];
    boxes.splice(4 * index, 4, x - width / 2, y - height / 2, x + width / 2, y + height / 2);
    if (!species.some(({ name }) => name === state.species)) species.push({ name: state.species, colour: "#fff" });
    labels[index] = species.findIndex(({ name }) => name === state.species);
  }

  /** Returns the indexes of the listed trees that touch the box; by default, all of them. @param {Box} box */
  findInBox([left, top, right, bottom] = getBoxAround([0, 0], Infinity)) {
    const { boxes, confidences } = this.layers;
    const threshold = Math.fround(this.threshold); // the service compares in float32
    const indexes = [];
    for (let index = 0, at = 0; index < confidences.length; index++, at += 4) {
      const touches = boxes[at] <= right && boxes[at + 2] >= left && boxes[at + 1] <= bottom && boxes[at + 3] >= top;
      if (touches && Math.fround(confidences[index] ?? 1) >= threshold) indexes.push(index);
    }
    return indexes;
  }

  /**
   * Returns the index of the tree with the nearest centre, of those whose boxes are within `radius` of `point`. With
   * `coreOnly`, `point` must be near that centre, so that a tree can be added where its neighbours' boxes overlap.
   * @param {Point} point @param {number} radius @param {boolean} coreOnly
   */
  findNearest(point, radius, coreOnly) {
    const candidates = this.findInBox(getBoxAround(point, radius)).map((index) => {
      const { centre, size } = this.getState(index);
      return { index, distance: getDistance(centre, point), core: Math.max(radius, CORE_FRACTION * Math.min(...size)) };
    });
    candidates.sort((first, second) => first.distance - second.distance);
    return candidates.find(({ distance, core }) => !coreOnly || distance <= core)?.index;
  }

  /** Returns the indexes of the trees in `box`, row by row and from left to right. @param {Box} box */
  findInReadingOrder(box) {
    const rowHeight = (box[3] - box[1]) / READING_ROW_COUNT;
    const positions = this.findInBox(box).map((index) => {
      const [x, y] = this.getState(index).centre;
      return { index, x, row: Math.floor(y / rowHeight) };
    });
    return positions.sort((first, second) => first.row - second.row || first.x - second.x).map(({ index }) => index);
  }

  /** @param {number} index */
  describeTree(index) {
    const confidence = this.formatConfidence(index);
    const [crownM, heightM] = [this.layers.crowns_m?.[index], this.layers.heights_m?.[index]];
    const parts = [
      this.getState(index).species,
      confidence && `confidence ${confidence}`,
      crownM && `crown ${crownM.toFixed(1)} m`,
      heightM && `${heightM.toFixed(1)} m tall`,
      this.layers.weaknesses?.[index] && `${this.layers.weaknesses[index]} beside its neighbours`,
    ];
    return parts.filter(Boolean).join(", ");
  }

  /** Rounds down, so that a tree shown as 0.50 is still listed at a threshold of 0.5. @param {number} index */
  formatConfidence(index) {
    const confidence = this.layers.confidences[index];
    return confidence === null ? null : (Math.floor(confidence * 100 + 1e-6) / 100).toFixed(2);
  }

  /** @param {Api.SpeciesColour[]} palette */
  updateColours(palette) {
    for (const species of this.layers.species)
      species.colour = palette.find(({ name }) => name === species.name)?.colour ?? species.colour;
  }

  /** Returns the state of the listed tree `id`, or null. @param {number} id */
  findById(id) {
    const index = this.layers.ids.indexOf(id);
    return index < 0 || this.layers.confidences[index] === REMOVED ? null : this.getState(index);
  }

  /**
   * Returns the old and the new state of each tree that `other` adds, removes, renames or moves by a pixel or more.
   * @param {Crowns} other
   */
  findChangedTrees(other) {
    other.threshold = this.threshold;
    const states = [this, other].flatMap((crowns) => crowns.findInBox().map((index) => crowns.getState(index)));
    return [...Map.groupBy(states, ({ id }) => id).values()]
      .filter(([old, current]) => old.species !== current?.species || getDistance(old.centre, current.centre) >= 1)
      .flat();
  }

  /** Returns the states of the trees whose centres are inside the patch's outline. */
  getStatesInPatch() {
    const [outline, context] = [buildPath(this.layers.outline.flat()), new OffscreenCanvas(1, 1).getContext("2d")];
    const states = this.findInBox().map((index) => this.getState(index));
    return states.filter(({ centre: [x, y] }) => context.isPointInPath(outline, x, y, "evenodd"));
  }
}

/** @param {Point[][]} rings @param {Transform} transform */
export function buildPath(rings, { scale, x, y } = { scale: 1, x: 0, y: 0 }) {
  const path = new Path2D();
  for (const [first, ...rest] of rings) {
    path.moveTo(first[0] * scale + x, first[1] * scale + y);
    for (const point of rest) path.lineTo(point[0] * scale + x, point[1] * scale + y);
  }
  return path;
}
