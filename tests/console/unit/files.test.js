import assert from "node:assert/strict";
import { test } from "node:test";
import { classifyFiles } from "../../../service/console/survey/files.js";

const getNames = (files) => files.map(({ name }) => name);

test("JSON and zip files are plots only if their content is", async () => {
  const plots = new File(['{"type": "FeatureCollection"}'], "stands.JSON");
  const others = [new File(["{}"], "notes.json"), new File(["PK a.jpg"], "photos.zip"), new File([], "wood.TIF")];
  const result = await classifyFiles([plots, ...others]);
  assert.equal(result.plots, plots);
  assert.deepEqual(getNames(result.images), ["wood.TIF"]);
  assert.deepEqual(getNames(result.rejections), ["notes.json", "photos.zip"]);
});

test("of two plot files, neither is chosen", async () => {
  const { plots, rejections } = await classifyFiles([new File([], "a.kml"), new File(["PK a.shp"], "b.zip")]);
  assert.deepEqual([plots, getNames(rejections)], [undefined, ["a.kml", "b.zip"]]);
});
