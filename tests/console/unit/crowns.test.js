import assert from "node:assert/strict";
import { test } from "node:test";
import { Crowns } from "../../../service/console/map/crowns.js";

function makeCrowns() {
  return new Crowns({
    ids: [1, 2, 3],
    boxes: [0, 0, 60, 60, 40, 0, 100, 60, 0, 200, 20, 220],
    confidences: [0.699999999, 0.4999, null],
    labels: [0, 0, 0],
    species: [{ name: "oak", colour: "#0f0" }],
  });
}

test("the threshold is compared in float32, and a corrected tree passes any", () => {
  const findAt = (threshold) => Object.assign(makeCrowns(), { threshold }).findInBox();
  assert.deepEqual([0.4, 0.7, 1].map(findAt), [[0, 1, 2], [0, 2], [2]]);
});

test("a confidence is rounded down", () => {
  const labels = [0, 1, 2].map((index) => makeCrowns().formatConfidence(index));
  assert.deepEqual(labels, ["0.70", "0.49", null]);
});

test("an editing click between two centres selects neither tree", () => {
  const crowns = makeCrowns();
  assert.equal(crowns.findNearest([52, 50], 5, false), 1);
  assert.equal(crowns.findNearest([52, 50], 5, true), undefined);
  assert.equal(crowns.findNearest([35, 35], 5, true), 0);
});

test("a removed tree is restored from its state, and an added tree can have a new species", () => {
  const crowns = makeCrowns();
  const before = crowns.getState(0);
  crowns.setState(1, null);
  crowns.setState(9, { species: "yew", centre: [5, 500], size: [0, 0] });
  assert.deepEqual(crowns.findInBox(), [1, 2, 3]);
  assert.deepEqual(crowns.getState(3), { id: 9, species: "yew", centre: [5, 500], size: [0, 0] });
  crowns.setState(1, before);
  assert.deepEqual(crowns.getState(crowns.findInBox()[0]), before);
});

test("reading order is by row, then from left to right", () => {
  const crowns = makeCrowns();
  crowns.setState(9, { species: "oak", centre: [5, 45], size: [0, 0] });
  assert.deepEqual(crowns.findInReadingOrder([0, 0, 400, 400]), [3, 0, 1, 2]);
});
