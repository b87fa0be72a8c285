import assert from "node:assert/strict";
import { test } from "node:test";
import { buildUrl } from "../../../service/console/api.js";
import { buildLink, parseRoute } from "../../../service/console/route.js";

test("a link restores its section, id and query", () => {
  const route = parseRoute(buildLink("surveys/a-1", { image: 0, text: "a&b=#?", page: false, patch: undefined }));
  assert.deepEqual(route, { section: "surveys", id: "a-1", query: { image: "0", text: "a&b=#?" } });
});

test("a fragment whose id could escape its API path matches no route", () => {
  assert.deepEqual(parseRoute("#/surveys/../users"), { section: undefined, id: undefined, query: {} });
});

test("an API URL is relative, and keeps false and 0 but not empty values", () => {
  const query = { everyone: false, offset: 0, name: "", model: null, before: undefined };
  assert.equal(buildUrl("jobs", query), "v1/jobs?everyone=false&offset=0");
});
