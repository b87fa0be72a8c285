import assert from "node:assert/strict";
import { test } from "node:test";
import { ApiError, session } from "../../../service/console/api.js";
import { Crowns } from "../../../service/console/map/crowns.js";
import { SaveQueue } from "../../../service/console/review/save-queue.js";

const PATCH_BOXES = [
  [0, 0, 100, 100],
  [100, 0, 200, 100],
];
session.user = { name: "ann" };

/** A queue over a fake service that has one tree in each of two patches. Tests modify `stored` as another tab would. */
function createFixture() {
  const stored = { revision: 0, species: ["oak", "oak"], states: ["open", "open"], edits: [] };
  const [saved, errors] = [[], []];
  const getReview = () => ({
    revision: stored.revision,
    edits: stored.edits.length,
    patches: stored.states.map((state, index) => ({ id: index + 1, box: PATCH_BOXES[index], state, author: "bo" })),
  });
  const getCrowns = () =>
    new Crowns({
      ids: [1, 2],
      boxes: [40, 40, 60, 60, 140, 40, 160, 60],
      confidences: [0.9, 0.9],
      labels: [0, 1],
      species: stored.species.map((name) => ({ name })),
    });
  async function callApi(method, path, options) {
    if (method === "GET") return path.endsWith("edits") ? stored : getReview();
    if (options.json.revision !== stored.revision)
      throw new ApiError(409, "", { type: "urn:crowncount:problem:stale" });
    saved.push(path.split("/").at(-1));
    stored.revision++;
    return getReview();
  }
  const viewer = { crowns: getCrowns(), setCrowns: (crowns) => Object.assign(viewer, { crowns }) };
  const hooks = {
    fetchTrees: async () => ({ crowns: getCrowns(), revision: stored.revision }),
    onReview() {},
    onStatus: (_, error) => error && errors.push(error.message),
  };
  const queue = new SaveQueue("image", viewer, getReview(), hooks, callApi);
  const save = (name, patchIndex) => queue.enqueue(() => queue.saveChange("POST", name, {}), [PATCH_BOXES[patchIndex]]);
  return { stored, saved, errors, queue, save };
}

test("a change merges with another user's check of the adjacent patch", async () => {
  const { stored, saved, errors, save } = createFixture();
  Object.assign(stored, { revision: 1, states: ["open", "checked"] });
  await save("skip", 0);
  assert.deepEqual([saved, errors], [["skip"], []]);
});

test("a change to a patch that has been checked meanwhile is not sent again", async () => {
  const { stored, saved, errors, save } = createFixture();
  Object.assign(stored, { revision: 1, states: ["checked", "open"] });
  await save("skip", 0);
  assert.deepEqual(saved, []);
  assert.match(errors[0], /not saved\. bo marked patch 1 as checked/);
});

test("a conflict that an earlier operation's merge revealed stops a waiting one, but not a later one", async () => {
  const { stored, saved, errors, save } = createFixture();
  Object.assign(stored, { revision: 1, species: ["oak", "yew"], edits: [{ author: "bo" }] });
  await Promise.all([save("unrelated", 0), save("conflicting", 1), save("dropped", 0)]);
  await save("deliberate", 1);
  assert.deepEqual(saved, ["unrelated", "deliberate"]);
  assert.equal(errors.length, 1);
  assert.match(errors[0], /not saved\. bo changed the trees here/);
});

test("undo is not sent once the same user has edited in another tab", async () => {
  const { stored, saved, errors, queue, save } = createFixture();
  queue.undoStack.push({ scope: [], trees: [] });
  Object.assign(stored, { revision: 1, species: ["oak", "yew"], edits: [{ author: "ann" }] });
  await save("undo", 0);
  assert.deepEqual(saved, []);
  assert.match(errors[0], /Nothing was undone/);
});
