// Plane geometry, independent of the DOM.

/** @param {number} value @param {number} min @param {number} max */
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);
/** @param {Point} first @param {Point} second */
export const getDistance = ([x1, y1], [x2, y2]) => Math.hypot(x1 - x2, y1 - y2);
/** The square that extends `radius` from a point in each direction. @param {Point} point @param {number} radius */
export const getBoxAround = ([x, y], radius) => [x - radius, y - radius, x + radius, y + radius];

/** Whether two boxes share more than an edge. @param {Box} first @param {Box} second */
export function boxesOverlap([left1, top1, right1, bottom1], [left2, top2, right2, bottom2]) {
  return left1 < right2 && left2 < right1 && top1 < bottom2 && top2 < bottom1;
}
