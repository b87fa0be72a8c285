// A canvas that shows part of an image, and pans and zooms by mouse, touch or keyboard.

import { createButton } from "../components.js";
import { h } from "../dom.js";
import { strokeWithHalo } from "./drawing.js";
import { clamp, getDistance } from "./geometry.js";

/**
 * All positions are in image pixels. `onPoint` receives the position of the pointer or the keyboard cursor, and `onTap`
 * that of a click, a touch or Space. If `onStroke` is set, dragging one pointer calls it instead of panning.
 * @typedef {{paint(context: CanvasRenderingContext2D): void, onPoint?(point: Point | null): void,
 *   onTap?(point: Point): void, onStroke?(start: Point, end: Point): void}} ViewportHooks
 */

/** @type {Record<string, Point>} */
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [STEP_PX, LONG_STEP_PX] = [10, 100];
const SCROLL_MARGIN_PX = 30; // the view pans when the keyboard cursor is this close to its edge
const DRAG_THRESHOLD_PX = 6;
const DOUBLE_CLICK_MS = 500;
const ZOOM_FACTOR = 1.6;

export class Viewport {
  /** @type {Transform} */
  transform = { scale: 1, x: 0, y: 0 };
  /** @type {Point | null} */
  cursor = null;
  #hooks;
  /** @type {Box} */
  #bounds;
  #fitted = true;
  #cursorVisible = false;
  /** The screen position of each pointer that is down. @type {Map<number, Point>} */
  #pointers = new Map();
  /** Set while exactly one pointer is down. @type {Point | null} */
  #pressPosition = null;
  #dragged = false;
  #frameId = 0;
  #lastClick = { position: [0, 0], time: -Infinity };

  /** @param {AbortSignal} signal @param {string} label @param {ViewportHooks} hooks */
  constructor(signal, label, hooks) {
    this.#hooks = hooks;
    const keyHelp = "Arrow keys move the cursor, with Shift farther. Plus and minus zoom.";
    this.canvas = h("canvas", { tabindex: 0, role: "application", "aria-label": `${label} ${keyHelp}` });
    this.buttons = [
      createButton("+", () => this.#zoomBy(ZOOM_FACTOR), { "aria-label": "Zoom in", repeatable: true }),
      createButton("−", () => this.#zoomBy(1 / ZOOM_FACTOR), { "aria-label": "Zoom out", repeatable: true }),
      createButton("Fit", () => this.#fitBounds()),
    ];
    const observer = new ResizeObserver(() => this.#resizeCanvas());
    observer.observe(this.canvas);
    signal.addEventListener("abort", () => observer.disconnect());
    this.#addListeners();
  }

  /** Limits the view to this box of the image, and shows all of it. @param {Box} bounds */
  setBounds(bounds) {
    [this.#bounds, this.cursor, this.#lastClick.time] = [bounds, null, -Infinity];
    this.#fitBounds();
  }

  get visibleBox() {
    return [...this.#toImage([0, 0]), ...this.#toImage([this.canvas.clientWidth, this.canvas.clientHeight])];
  }

  requestPaint() {
    if (this.#bounds) this.#frameId ||= requestAnimationFrame(() => this.#paintFrame());
  }

  /** Moves the keyboard cursor to an image pixel, and pans it into view. @param {Point} point */
  moveCursor([x, y]) {
    const [left, top, right, bottom] = this.#bounds;
    this.#setCursor([clamp(x, left, right), clamp(y, top, bottom)], true);
    const [screenX, screenY] = this.#toScreen(this.cursor);
    this.#panBy(
      clamp(screenX, SCROLL_MARGIN_PX, this.canvas.clientWidth - SCROLL_MARGIN_PX) - screenX,
      clamp(screenY, SCROLL_MARGIN_PX, this.canvas.clientHeight - SCROLL_MARGIN_PX) - screenY,
    );
  }

  /** @param {Point} point */
  #toImage([x, y]) {
    return [(x - this.transform.x) / this.transform.scale, (y - this.transform.y) / this.transform.scale];
  }

  /** @param {Point} point */
  #toScreen([x, y]) {
    return [x * this.transform.scale + this.transform.x, y * this.transform.scale + this.transform.y];
  }

  get #screenCentre() {
    return [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2];
  }

  get #fitScale() {
    const [left, top, right, bottom] = this.#bounds;
    return Math.min(this.canvas.clientWidth / (right - left), this.canvas.clientHeight / (bottom - top)) || 1;
  }

  #resizeCanvas() {
    this.canvas.width = Math.max(Math.round(this.canvas.clientWidth * devicePixelRatio), 1);
    this.canvas.height = Math.max(Math.round(this.canvas.clientHeight * devicePixelRatio), 1);
    if (!this.#bounds) return;
    if (this.#fitted) this.#fitBounds();
    else this.#panBy(0, 0);
  }

  #fitBounds() {
    this.#setTransform({ scale: this.#fitScale, x: 0, y: 0 });
    this.#fitted = true;
  }

  /** Centres the bounds if they fit, and otherwise keeps the canvas covered. @param {Transform} transform */
  #setTransform({ scale, x, y }) {
    const [left, top, right, bottom] = this.#bounds;
    /** @type {(offset: number, min: number, max: number) => number} */
    const limitOffset = (offset, min, max) => (min > max ? (min + max) / 2 : clamp(offset, min, max));
    this.transform = {
      scale,
      x: limitOffset(x, this.canvas.clientWidth - right * scale, -left * scale),
      y: limitOffset(y, this.canvas.clientHeight - bottom * scale, -top * scale),
    };
    this.#fitted = false;
    this.requestPaint();
  }

  /** Zooms about `pivot`, a screen position. @param {number} factor @param {Point} [pivot] */
  #zoomBy(factor, pivot = this.#cursorVisible && this.cursor ? this.#toScreen(this.cursor) : this.#screenCentre) {
    const scale = clamp(this.transform.scale * factor, this.#fitScale, Math.max(8, 4 * this.#fitScale));
    const [x, y] = this.#toImage(pivot);
    this.#setTransform({ scale, x: pivot[0] - x * scale, y: pivot[1] - y * scale });
  }

  /** @param {number} dx @param {number} dy */
  #panBy(dx, dy) {
    this.#setTransform({ scale: this.transform.scale, x: this.transform.x + dx, y: this.transform.y + dy });
  }

  /** @param {Point | null} point @param {boolean} byKeyboard */
  #setCursor(point, byKeyboard) {
    if (this.#cursorVisible) this.requestPaint();
    [this.cursor, this.#cursorVisible] = [point, byKeyboard];
    this.#hooks.onPoint?.(point);
  }

  #emitTap() {
    const [[x, y], [left, top, right, bottom]] = [this.cursor, this.#bounds];
    if (x >= left && x < right && y >= top && y < bottom) this.#hooks.onTap?.(this.cursor);
  }

  #addListeners() {
    /** @type {<T extends keyof HTMLElementEventMap>(type: T, on: (event: HTMLElementEventMap[T]) => void) => void} */
    const addListener = (type, listener) =>
      this.canvas.addEventListener(type, (event) => this.#bounds && listener(event), { passive: false });
    const getPosition = (/** @type {MouseEvent} */ event) => [event.offsetX, event.offsetY];
    addListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      this.canvas.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, getPosition(event));
      [this.#pressPosition, this.#dragged] = [this.#pointers.size === 1 ? getPosition(event) : null, false];
      this.#setCursor(this.#toImage(getPosition(event)), false);
    });
    addListener("pointermove", (event) => {
      if (this.#pointers.has(event.pointerId)) this.#onDrag(event.pointerId, getPosition(event));
      else this.#setCursor(this.#toImage(getPosition(event)), false);
    });
    addListener("pointerup", (event) => {
      if (!this.#pointers.delete(event.pointerId) || !this.#pressPosition || this.#dragged) return;
      // A double click is one tap, or its second click would reverse the edit that its first made.
      const { position, time } = this.#lastClick;
      this.#lastClick = { position: this.#pressPosition, time: event.timeStamp };
      const isNear = getDistance(position, this.#pressPosition) < DRAG_THRESHOLD_PX;
      if (!isNear || event.timeStamp - time > DOUBLE_CLICK_MS) this.#emitTap();
    });
    addListener("pointercancel", (event) => this.#pointers.delete(event.pointerId));
    addListener("pointerleave", (event) => {
      if (event.pointerType === "mouse" && !this.#cursorVisible) this.#setCursor(null, false);
    });
    addListener("dblclick", (event) => this.#hooks.onTap || this.#zoomBy(2, getPosition(event)));
    addListener("wheel", (event) => {
      event.preventDefault();
      const rate = event.deltaMode ? 0.06 : event.ctrlKey ? 0.01 : 0.002; // per line, touchpad pinch unit, or pixel
      this.#zoomBy(Math.exp(-event.deltaY * rate), getPosition(event));
    });
    addListener("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      const direction = ARROW_DIRECTIONS[event.key];
      if (direction) {
        const [x, y] = this.cursor ?? this.#toImage(this.#screenCentre);
        const step = (event.shiftKey ? LONG_STEP_PX : STEP_PX) / this.transform.scale;
        this.moveCursor([x + step * direction[0], y + step * direction[1]]);
      } else if ("+=-".includes(event.key)) this.#zoomBy(event.key === "-" ? 1 / ZOOM_FACTOR : ZOOM_FACTOR);
      else if (event.key !== " ") return;
      else if (this.cursor && !event.repeat) this.#emitTap();
      event.preventDefault();
    });
  }

  /** @param {number} pointerId @param {Point} position */
  #onDrag(pointerId, position) {
    if (this.#pressPosition && !this.#dragged && getDistance(position, this.#pressPosition) < DRAG_THRESHOLD_PX) return;
    this.#dragged = true;
    const previous = this.#pointers.get(pointerId);
    this.#pointers.set(pointerId, position);
    if (this.#pressPosition && this.#hooks.onStroke)
      return this.#hooks.onStroke(this.#toImage(this.#pressPosition), this.#toImage(position));
    const pointerCount = this.#pointers.size;
    this.#panBy((position[0] - previous[0]) / pointerCount, (position[1] - previous[1]) / pointerCount);
    const [, other] = [...this.#pointers].find(([id]) => id !== pointerId) ?? [];
    if (!other) return;
    const pinchFactor = Math.max(getDistance(position, other), 1) / Math.max(getDistance(previous, other), 1);
    this.#zoomBy(pinchFactor, [(position[0] + other[0]) / 2, (position[1] + other[1]) / 2]);
  }

  #paintFrame() {
    this.#frameId = 0;
    const context = this.canvas.getContext("2d");
    const { scale, x, y } = this.transform;
    context.reset();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.transform(scale, 0, 0, scale, x, y);
    this.#hooks.paint(context);
    if (!this.#cursorVisible || !this.cursor) return;
    const [[cursorX, cursorY], radius] = [this.cursor, 12 / scale];
    const cross = new Path2D(`M${cursorX} ${cursorY}m${-radius} 0h${2 * radius}m${-radius} ${-radius}v${2 * radius}`);
    strokeWithHalo(context, "#fff", () => context.stroke(cross), scale);
  }
}
