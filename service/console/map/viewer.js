// An image with its crowns drawn over it.

import { createButton } from "../components.js";
import { h, setChildren } from "../dom.js";
import { drawCrowns, strokeWithHalo } from "./drawing.js";
import { Viewport } from "./viewport.js";

/** @import { Crowns } from "./crowns.js" */
/** @import { ImagePyramid, ImageTile } from "./images.js" */

const MAX_LIVE_CROWNS = 2500; // with more in view, the cached overlay is reused until the view stops moving
const REDRAW_DELAY_MS = 120;
const HIT_RADIUS_PX = 12; // in screen pixels, sized for a finger

export class Viewer {
  /** @type {Crowns} */
  crowns;
  #overlay = h("canvas");
  /** The transform that `#overlay` was drawn with, or null if it is outdated. @type {Transform | null} */
  #overlayTransform = null;
  #caption = h("p.caption", { "aria-live": "polite", hidden: true });
  /** @type {import("./viewport.js").ViewportHooks} */
  #hooks = { paint: (context) => this.#paintLayers(context), onPoint: (point) => this.#updateHover(point) };
  #boxesVisible = true;
  /** @type {ImagePyramid | ImageTile} */
  #imagery;
  /** @type {number | undefined} */
  #hoverIndex;
  #redrawTimer = 0;

  /** @param {AbortSignal} signal */
  constructor(signal) {
    const label = "The image with its trees boxed. T goes to the next tree, and H hides the boxes.";
    this.viewport = new Viewport(signal, label, this.#hooks);
    const toggleBoxes = () => {
      this.#boxesVisible = !this.#boxesVisible;
      toggle.ariaPressed = String(this.#boxesVisible);
      this.viewport.requestPaint();
    };
    const toggle = createButton("Boxes", toggleBoxes, { "aria-pressed": "true", repeatable: true });
    const { canvas, buttons } = this.viewport;
    this.element = h("div.viewer", canvas, h("div.row.tools", toggle, buttons), this.#caption);
    canvas.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
      if (ctrlKey || metaKey) return;
      if (key === "t" || key === "T") this.#selectNextTree(key === "t" ? 1 : -1);
      if (key === "h") toggleBoxes();
    });
  }

  /** @param {Box} bounds @param {ImagePyramid | ImageTile} imagery @param {Crowns} crowns */
  showImage(bounds, imagery, crowns) {
    this.#imagery = imagery;
    this.viewport.setBounds(bounds);
    this.setCrowns(crowns);
  }

  /** @param {Crowns} crowns */
  setCrowns(crowns) {
    crowns.threshold = this.crowns?.threshold ?? 0;
    this.crowns = crowns;
    this.redrawCrowns();
  }

  /** Enters editing mode, in which trees have dots to click. Null leaves it. @param {(point: Point) => void} onTap */
  setTapHandler(onTap) {
    this.#hooks.onTap = onTap;
    this.element.classList.toggle("editing", Boolean(onTap));
    if (this.crowns) this.redrawCrowns();
  }

  /** Returns the state of the tree that an editing click on `point` selects, or null. @param {Point} point */
  findTree(point) {
    const index = this.#findIndex(point, true);
    return index === undefined ? null : this.crowns.getState(index);
  }

  /** Repaints when `tile` has loaded, and returns it. @param {ImageTile} tile */
  watchTile(tile) {
    tile.loaded.then(
      () => this.viewport.requestPaint(),
      (error) => this.setCaption(`Part of the picture could not be loaded. ${error.message}`),
    );
    return tile;
  }

  /** Must be called after `crowns` is modified. */
  redrawCrowns() {
    this.#overlayTransform = null;
    this.#updateHover(this.viewport.cursor);
    this.viewport.requestPaint();
  }

  /** @param {string} text */
  setCaption(text) {
    if (this.#caption.textContent !== text) setChildren(this.#caption, text).hidden = !text;
  }

  focusCanvas() {
    this.viewport.canvas.focus({ preventScroll: true });
  }

  /** @param {Point} point */
  #findIndex(point, coreOnly = Boolean(this.#hooks.onTap)) {
    return this.crowns.findNearest(point, HIT_RADIUS_PX / this.viewport.transform.scale, coreOnly);
  }

  /** @param {Point | null} point */
  #updateHover(point) {
    const index = point ? this.#findIndex(point) : undefined;
    if (index !== this.#hoverIndex) this.viewport.requestPaint();
    this.#hoverIndex = index;
    this.setCaption(index === undefined ? "" : this.crowns.describeTree(index));
  }

  /** @param {1 | -1} step */
  #selectNextTree(step) {
    const indexes = this.crowns.findInReadingOrder(this.viewport.visibleBox);
    if (!indexes.length) return;
    const position = indexes.indexOf(this.#hoverIndex);
    const next = indexes.at(position < 0 ? 0 : (position + step) % indexes.length);
    this.viewport.moveCursor(this.crowns.getState(next).centre);
  }

  /** @param {CanvasRenderingContext2D} context */
  #paintLayers(context) {
    this.#imagery.paint(context, this.viewport);
    if (!this.#boxesVisible) return;
    this.#paintCrowns(context);
    if (this.#hoverIndex === undefined) return;
    const [{ scale }, [x, y]] = [this.viewport.transform, this.crowns.getState(this.#hoverIndex).centre];
    const ring = new Path2D();
    ring.arc(x, y, HIT_RADIUS_PX / scale, 0, 2 * Math.PI);
    strokeWithHalo(context, "#fff", () => context.stroke(ring), scale);
  }

  /** @param {CanvasRenderingContext2D} context */
  #paintCrowns(context) {
    const [overlay, { canvas, transform, visibleBox }] = [this.#overlay, this.viewport];
    const indexes = this.crowns.findInBox(visibleBox);
    const resized = overlay.width !== canvas.width || overlay.height !== canvas.height;
    if (resized) Object.assign(overlay, { width: canvas.width, height: canvas.height });
    clearTimeout(this.#redrawTimer);
    if (resized || !this.#overlayTransform || indexes.length <= MAX_LIVE_CROWNS) {
      this.#overlayTransform = transform;
      drawCrowns(overlay.getContext("2d"), this.crowns, indexes, transform, Boolean(this.#hooks.onTap));
    } else if (this.#overlayTransform !== transform) {
      this.#redrawTimer = window.setTimeout(() => this.redrawCrowns(), REDRAW_DELAY_MS);
    }
    const { scale, x, y } = this.#overlayTransform;
    const [width, height] = [canvas.width, canvas.height].map((side) => side / devicePixelRatio / scale);
    context.drawImage(overlay, -x / scale, -y / scale, width, height);
  }
}
