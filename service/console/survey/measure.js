// A dialog that measures one crown before the upload, which gives the scale of an image of unknown resolution.

import { h, setChildren } from "../dom.js";
import { openDialog } from "../forms.js";
import { strokeWithHalo } from "../map/drawing.js";
import { getDistance } from "../map/geometry.js";
import { Viewport } from "../map/viewport.js";

/** @param {File | undefined} file @param {AbortSignal} signal @param {(widthPx: number) => void} onMeasured */
export async function measureCrown(file, signal, onMeasured) {
  if (!file) throw new Error("Choose an image first.");
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("A browser cannot show this image. Measure a crown in a viewer, and type its width in pixels.");
  });
  /** No point, the first edge, or both edges. @type {Point[]} */
  let edges = [];
  const getWidth = () => (edges.length === 2 ? Math.round(getDistance(edges[0], edges[1])) : 0);
  const instruction = "Zoom in, and drag across a typical crown, or click its two edges.";
  const status = h("p", { "aria-live": "polite" }, instruction);

  /** @param {Point[]} points */
  function onStroke(...points) {
    edges = points;
    setChildren(status, edges.length === 2 ? `The crown is ${getWidth()} px wide.` : "Now the opposite edge.");
    viewport.requestPaint();
  }

  /** @param {CanvasRenderingContext2D} context */
  function paint(context) {
    context.drawImage(bitmap, 0, 0);
    if (!edges.length) return;
    const [[x1, y1], [x2, y2], { scale }] = [edges[0], edges.at(-1), viewport.transform];
    context.moveTo(x1, y1);
    context.lineTo(x2, y2);
    const radius = Math.max(getWidth() / 2, 2 / scale);
    context.arc((x1 + x2) / 2, (y1 + y2) / 2, radius, Math.atan2(y2 - y1, x2 - x1), 4 * Math.PI);
    strokeWithHalo(context, "#fd0", () => context.stroke(), scale);
  }

  async function submitWidth() {
    if (getWidth() < 2) throw new Error("Drag across a crown first.");
    onMeasured(getWidth());
  }

  const onTap = (/** @type {Point} */ point) => (edges.length === 1 ? onStroke(edges[0], point) : onStroke(point));
  const viewport = new Viewport(signal, "The image. Space marks each edge of a crown.", { paint, onStroke, onTap });
  const viewer = h("div.viewer", viewport.canvas, h("div.row.tools", viewport.buttons));
  openDialog("Measure a crown", "Use this width", submitWidth, viewer, status).classList.add("wide");
  viewport.setBounds([0, 0, bitmap.width, bitmap.height]);
}
