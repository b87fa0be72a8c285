// The page on which a person checks a random sample of patches, one at a time.

import { getJson, postJson } from "../api.js";
import { createButton, createWarnings } from "../components.js";
import { h, setChildren } from "../dom.js";
import { formatCount, formatNumber, formatPercent, formatRange } from "../format.js";
import { openDialog } from "../forms.js";
import { Crowns } from "../map/crowns.js";
import { ImageTile } from "../map/images.js";
import { Viewer } from "../map/viewer.js";
import { buildLink } from "../route.js";
import { createAdaptationPanel } from "./adaptation.js";
import { addKeyHint, createEditor } from "./editor.js";
import { openPlanDialog } from "./planning.js";

const EXTRA_PATCH_COUNT = 10;
const MAX_HISTORY_BARS = 12;
const KEY_HELP = "Arrow keys move a cursor, Space clicks, and a species' key renames the tree under it.";

/** @param {HTMLElement} root @param {Api.Job} job @param {PageContext} context */
export async function renderChecker(root, job, context) {
  const path = `jobs/${job.id}/images/${Number(context.query.image ?? 0)}`;
  /** @type {Api.Standing} */
  const initialReview = await getJson(`${path}/review`);
  const viewer = new Viewer(context.signal);
  const [heading, treeCount, endPanel] = [h("h2", "Loading a patch…"), h("p"), h("div.stack")];
  const estimatePanel = h("div.stack", { "aria-live": "polite" });
  const estimateHistory = initialReview.estimate ? [initialReview.estimate] : [];
  /** The patch that is shown, or null when none is left. @type {Api.PatchInView | null} */
  let patch = null;
  /** @type {{id: number, tile: ImageTile} | null} */
  let prefetched = null;

  const shortcuts = { n: () => markPatch("checked"), s: () => markPatch("skipped"), b: openPreviousPatch };
  const hooks = { fetchTrees, onReview: renderPanel, shortcuts, getPatchBox: () => patch.box };
  const editor = createEditor(path, viewer, initialReview, hooks, context.signal);
  const { queue } = editor;

  async function fetchTrees(patchId = patch.id) {
    /** @type {Api.PatchInView} */
    const fetched = await getJson(`${path}/patches/${patchId}`);
    const knownSpecies = new Set(queue.review.species.map(({ name }) => name));
    const hasNewSpecies = fetched.trees.some(({ species }) => !knownSpecies.has(species));
    const { species } = hasNewSpecies ? await getJson(`${path}/review`) : queue.review;
    if (fetched.id === patch?.id) patch = fetched;
    return { ...fetched, crowns: Crowns.fromPatch(fetched, species) };
  }

  const loadTile = (/** @type {Box} */ box) => new ImageTile(box, `${path}/picture`, { box: box.join() });
  /** The patches that are done or pending. An open one that a change of plots has made obsolete is neither. */
  function listPatches() {
    const { patches, pending_patches: pending } = queue.review;
    return patches.filter(({ id, state }) => state !== "open" || pending.includes(id));
  }

  function findNextPatch() {
    const id = queue.review.pending_patches.find((pendingId) => pendingId !== patch?.id);
    return id ? { id } : undefined;
  }

  /** Waits for the image, so that a patch cannot be accepted unseen. @param {{id: number}} [target] */
  async function openPatch(target) {
    const fetched = target ? await fetchTrees(target.id) : null;
    const tile = fetched && (prefetched?.id === fetched.id ? prefetched.tile : loadTile(fetched.view));
    prefetched = null;
    await tile?.loaded;
    patch = fetched;
    editor.resetState(patch?.revision);
    if (patch) viewer.showImage(patch.view, tile, fetched.crowns);
    context.updateQuery({ patch: patch?.id });
    renderPanel();
    if (!patch) return endPanel.querySelector("a").focus();
    viewer.focusCanvas();
    prefetchNextPatch().catch(() => {
      prefetched = null; // `openPatch` then fetches it again
    });
  }

  async function prefetchNextPatch() {
    const next = findNextPatch();
    if (!next) return;
    const tile = loadTile((await getJson(`${path}/patches/${next.id}`)).view);
    prefetched = { id: next.id, tile };
    await tile.loaded;
  }

  function openPreviousPatch() {
    const findPrevious = () => listPatches().findLast(({ id }) => id < (patch?.id ?? Infinity));
    return queue.enqueue(() => openPatch(findPrevious() ?? patch));
  }

  /** @param {"checked" | "skipped"} state */
  function markPatch(state) {
    if (!patch) return;
    async function saveState() {
      const { estimate } = await queue.saveChange("PUT", `patches/${patch.id}`, { state });
      if (estimate) estimateHistory.push(estimate);
      await openPatch(findNextPatch());
    }
    const enqueueState = () => queue.enqueue(saveState, [patch.box]);
    if (patch.state !== "checked" || state === "checked") return enqueueState();
    const note = h("p", `${patch.author} has checked this patch. Skipping it removes that check from the estimate.`);
    openDialog(`Skip patch ${patch.id}?`, "Yes, skip it", enqueueState, note);
  }

  async function drawPatches() {
    const previousCount = queue.review.patches.length;
    queue.review = await (queue.review.estimate
      ? postJson(`${path}/patches`, { count: EXTRA_PATCH_COUNT })
      : postJson(`${path}/plan`, {})); // exactly as many as an interval needs
    if (queue.review.patches.length === previousCount)
      throw new Error("Every part of the ground has been drawn already.");
    await openPatch(findNextPatch());
  }

  async function planChecks() {
    const { result } = await getJson(`jobs/${job.id}/summary`, { image: context.query.image });
    openPlanDialog(path, result, (review) => {
      queue.review = review;
      return openPatch(findNextPatch());
    });
  }

  function renderPanel() {
    const { estimate, basis, warnings } = queue.review;
    const patches = listPatches();
    const doneCount = patches.filter(({ state }) => state !== "open").length;
    for (const element of [viewer.element, patchPanel, help]) element.hidden = !patch;
    endPanel.hidden = Boolean(patch);
    layout.className = patch ? "result checker" : "checker finished";
    setChildren(heading, patch ? `Patch ${patch.id} of ${queue.review.patches.length}` : "No patch is left to check");
    if (patch) {
      if (patch.state !== "open") heading.append(" ", h("span.badge", patch.state));
      const count = formatCount(viewer.crowns.getStatesInPatch().length, "tree");
      setChildren(treeCount, `${count} in the frame. Every crown whose centre is inside needs one dot.`);
    }
    setChildren(
      estimatePanel,
      h("progress", { "aria-label": "Patches done", value: doneCount, max: patches.length }),
      estimate && h("p.total", h("strong", formatNumber(estimate.count)), " trees", h("br"), formatInterval(estimate)),
      createIntervalHistory(estimateHistory.slice(-MAX_HISTORY_BARS)),
      h("small", basis),
      createWarnings("About this estimate", warnings),
    );
  }

  const resultLink = buildLink(`surveys/${job.id}`, { image: context.query.image });
  const stepButtons = [
    createButton(addKeyHint("Right, next", "N"), shortcuts.n, { class: "primary" }),
    createButton(addKeyHint("Skip", "S"), shortcuts.s, { title: "Only if you cannot tell: it widens the interval." }),
    createButton(addKeyHint("Back", "B"), shortcuts.b),
  ];
  const patchPanel = h("div.stack", h("div.row.steps", stepButtons), treeCount, editor.element);
  const help = h("small", h("a", { href: resultLink }, "Stop for now"), `. ${KEY_HELP}`);
  const sidebar = h("section.card", { "aria-label": "Check" }, heading, patchPanel, estimatePanel, help, endPanel);
  const layout = h("div", viewer.element, sidebar);
  const adaptation = createAdaptationPanel(job, context);
  const endButtons = [
    createButton("Draw more patches", drawPatches),
    createButton("Plan the checks", planChecks),
    createButton("Back", openPreviousPatch),
  ];
  setChildren(
    endPanel,
    h("p", "More patches narrow the interval. So may adapting the model, if you corrected much."),
    h("div.row", h("a.button.primary", { href: resultLink }, "See the result"), endButtons),
    adaptation.element,
  );
  new IntersectionObserver(([{ isIntersecting }]) => isIntersecting && adaptation.refresh()).observe(endPanel);
  // `renderPanel` reveals these once the first patch has loaded.
  for (const element of [viewer.element, patchPanel, help, endPanel]) element.hidden = true;
  setChildren(root, layout);
  const requestedPatch = initialReview.patches.find(({ id }) => id === Number(context.query.patch));
  await (initialReview.patches.length ? openPatch(requestedPatch ?? findNextPatch()) : drawPatches());
}

/** @param {Api.Interval} estimate */
function formatInterval({ count, low, high }) {
  return `${formatRange({ low, high })}, or ${count ? `±${formatPercent(Math.max(count - low, high - count) / count, 1)}` : "none"}`;
}

/** One bar for each estimate, on a common scale, with the latest at the bottom. @param {Api.Interval[]} estimates */
function createIntervalHistory(estimates) {
  if (estimates.length < 2) return null;
  const min = Math.min(...estimates.map(({ low }) => low));
  const span = Math.max(...estimates.map(({ high }) => high)) - min || 1;
  const bars = estimates.map(({ low, high }) => {
    const bar = h("span");
    bar.style.marginLeft = `${(99 * (low - min)) / span}%`;
    bar.style.width = `${1 + (99 * (high - low)) / span}%`;
    return bar;
  });
  const label = `The interval has gone from ${formatRange(estimates[0])} to ${formatRange(estimates.at(-1))}.`;
  return h("div.interval-history", { role: "img", "aria-label": label }, bars);
}
