import assert from "node:assert/strict";
import { test } from "node:test";
import * as format from "../../../service/console/format.js";
import { findParameters, substituteLabels } from "../../../service/console/labels.js";

test("an unknown value is a dash, and zero is not", () => {
  for (const formatValue of [format.formatNumber, format.formatSignificant, format.formatPercent]) {
    assert.deepEqual([formatValue(null), formatValue(undefined)], ["–", "–"]);
    assert.match(formatValue(0), /^0%?$/);
  }
});

test("values below 100 have three significant digits, and larger ones are integers", () => {
  const formatted = [0.04567, 1.5, 99.96, 100.5, 12345.6].map(format.formatSignificant);
  assert.deepEqual(formatted, ["0.0457", "1.5", "100", "101", "12,346"]);
});

test("byte counts use decimal units", () => {
  assert.deepEqual([0, 999, 1000, 2.5e9].map(format.formatBytes), ["0 bytes", "999 bytes", "1 kB", "2.5 GB"]);
});

test("centimetres convert to metres without floating-point residue", () => {
  assert.deepEqual(["0.7", undefined].map(format.toMetres), [0.007, undefined]);
});

test("quoted parameters become labels, and other quoted names are unchanged", () => {
  const message = "Set `gsd_m`, or `gsd_m` in `data`. The scale of `constructor` is $&.";
  assert.deepEqual(findParameters(message), ["gsd_m", "gsd_m"]);
  assert.equal(
    substituteLabels(message),
    "Set “Ground resolution”, or “Ground resolution” in `data`. The scale of `constructor` is $&.",
  );
});
