import assert from "node:assert/strict";
import { test } from "node:test";
import { computeTicks } from "../../../service/console/pages/chart.js";
import { listActionOptions, toLogQuery } from "../../../service/console/pages/logs.js";
import { listPromotionWarnings } from "../../../service/console/pages/promotion.js";
import { describeProgress } from "../../../service/console/pages/run.js";
import { listModelOptions } from "../../../service/console/survey/upload.js";

test("ticks are round and cover the maximum", () => {
  assert.deepEqual(computeTicks(1), [0, 0.2, 0.4, 0.6, 0.8, 1]);
  assert.deepEqual(computeTicks(12), [0, 5, 10, 15]);
});

test("a log filter covers whole local days, across a change of clocks", () => {
  process.env.TZ = "Europe/Stockholm";
  const query = toLogQuery({ since: "2026-03-29", until: "2026-03-29" });
  assert.deepEqual(query, { since: "2026-03-28T23:00:00.000Z", until: "2026-03-29T22:00:00.000Z" });
});

test("a run's remaining time is extrapolated from its epochs", () => {
  const run = { state: "running", planned_epochs: 10, epochs: [{ epoch: 2, seconds: 150 }] };
  assert.equal(describeProgress(run), "Epoch 2 of 10, about 10 min to go");
  assert.equal(describeProgress({ ...run, state: "cancelled" }), "Epoch 2 of 10");
});

test("promotion warns of a missing evaluation and of classes that would be lost", () => {
  const candidate = { reference: "palms@1", model: { classes: ["palm"] } };
  const current = { reference: "crowns@2", model: { classes: ["tree", "palm"] } };
  assert.deepEqual(listPromotionWarnings(candidate, current, [{ model: "palms@1", state: "failed" }], []), [
    "It has not been scored on any dataset.",
    "It does not know tree, which crowns@2 counts.",
  ]);
});

test("a model that was chosen stays listed when it is no longer served", () => {
  const models = [{ name: "palms", version: "2", classes: ["palm"] }];
  const values = listModelOptions(models, undefined, "palms@1").map(([value]) => value);
  assert.deepEqual(values, ["", "palms@1"]);
});

test("a log action is listed once, even if it is also a prefix", () => {
  const values = listActionOptions(["key.create", "key.revoke", "sign_in", "sign_in.refused"]).map(([value]) => value);
  assert.deepEqual(values, ["", "key", "key.create", "key.revoke", "sign_in", "sign_in.refused"]);
});
