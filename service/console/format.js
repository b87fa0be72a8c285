// Number formatting. An unknown value is a dash, never a zero.
// The locale is always English, like the text, so that "1.234" has one meaning everywhere.

const UNKNOWN = "–";

/** @param {number | null | undefined} value */
export function formatNumber(value, digits = 0) {
  return value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? UNKNOWN;
}

/** Three significant digits below 100, and an integer from there. @param {number | null | undefined} value */
export function formatSignificant(value) {
  if (Math.abs(value ?? Infinity) >= 100) return formatNumber(value);
  return value.toLocaleString("en", { maximumSignificantDigits: 3 });
}

/** @param {number | null | undefined} fraction */
export function formatPercent(fraction, digits = 0) {
  return typeof fraction === "number" ? `${formatNumber(100 * fraction, digits)}%` : UNKNOWN;
}

/** @param {{low: number, high: number}} range */
export const formatRange = ({ low, high }) => `${formatNumber(low)} to ${formatNumber(high)}`;
/** @param {number} count @param {string} noun */
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
/** @param {number | null} metres */
export const formatResolution = (metres) => metres && `${formatSignificant(100 * metres)} cm/px`;
/** @param {number | undefined} centimetres */
export const toMetres = (centimetres) => centimetres && Number((centimetres / 100).toPrecision(10));

/** @param {number} bytes */
export function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log10(Math.max(bytes, 1)) / 3), 4);
  return `${formatSignificant(bytes / 1000 ** power)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {Api.Bounds | null} [bounds] */
export const formatBounds = (bounds) =>
  bounds && `${formatSignificant(bounds.low)} to ${formatSignificant(bounds.high)}`;
