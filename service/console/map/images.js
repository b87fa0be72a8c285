// The imagery under the trees: an overview, and detail tiles that load as the user zooms in.

import { callApi } from "../api.js";
import { boxesOverlap } from "./geometry.js";

const MAX_DETAIL_TILES = 24; // with more in view, the overview is as sharp as the screen

/** A bitmap that covers `box` of the image. `loaded` settles when it has been fetched. */
export class ImageTile {
  #box;

  /** @param {Box} box @param {string} path @param {Query} query */
  constructor(box, path, query) {
    this.#box = box;
    this.loaded = callApi("GET", path, { query, responseType: "blob" }).then(async (blob) => {
      this.bitmap = await createImageBitmap(blob);
    });
  }

  /** @param {CanvasRenderingContext2D} context */
  paint(context) {
    const [left, top, right, bottom] = this.#box;
    if (this.bitmap) context.drawImage(this.bitmap, left, top, right - left, bottom - top);
  }
}

export class ImagePyramid {
  /** An LRU cache: the least recently painted tile is first. @type {Map<number, ImageTile>} */
  #detailTiles = new Map();
  #layers;
  #loadTile;
  #overview;

  /** @param {string} path @param {Api.Layers} layers @param {(tile: ImageTile) => ImageTile} watchTile */
  constructor(path, layers, watchTile) {
    this.#layers = layers;
    /** @type {(box: Box, detail?: number) => ImageTile} */
    const loadTile = (box, detail) => watchTile(new ImageTile(box, path, { detail }));
    this.#loadTile = loadTile;
    this.#overview = loadTile([0, 0, layers.width, layers.height]);
  }

  /** @param {CanvasRenderingContext2D} context @param {import("./viewport.js").Viewport} viewport */
  paint(context, { transform, visibleBox }) {
    this.#overview.paint(context);
    const { details, width } = this.#layers;
    if (!this.#overview.bitmap || transform.scale * devicePixelRatio <= this.#overview.bitmap.width / width) return;
    const visibleDetails = details.filter(([, ...box]) => boxesOverlap(box, visibleBox));
    if (visibleDetails.length > MAX_DETAIL_TILES) return;
    for (const [detail, ...box] of visibleDetails) {
      const tile = this.#detailTiles.get(detail) ?? this.#loadTile(box, detail);
      this.#detailTiles.delete(detail);
      this.#detailTiles.set(detail, tile);
      tile.paint(context);
    }
    for (const detail of [...this.#detailTiles.keys()].slice(0, -MAX_DETAIL_TILES)) this.#detailTiles.delete(detail);
  }
}
