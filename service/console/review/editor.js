// The tools that add, remove, rename and move trees, by pointer or by keyboard, in a patch or on the whole image.

import { createAlert, createButton, createSwatch, showToast } from "../components.js";
import { h, setChildren } from "../dom.js";
import { createInput } from "../forms.js";
import { getBoxAround } from "../map/geometry.js";
import { SaveQueue } from "./save-queue.js";

/**
 * `fetchTrees` and `onReview` are as for SaveQueue. The checker also passes `shortcuts` and `getPatchBox`.
 * @typedef {Pick<import("./save-queue.js").QueueHooks, "fetchTrees" | "onReview"> &
 *   {shortcuts?: Record<string, () => unknown>, getPatchBox?(): Box}} EditorHooks
 */

const TOOLS = {
  toggle: { key: "a", label: "Add, remove", hint: "Click a tree's dot to remove it, and anywhere else to add one." },
  rename: { key: "r", label: "Rename", hint: "Click a tree's dot to give it the chosen species." },
  move: { key: "m", label: "Move", hint: "Click a tree's dot, and then where it should be." },
  gap: { key: "g", label: "Delete gap", hint: "Click a red ring where no tree is missing." },
};
const CONFLICT_RADIUS_PX = 60; // in screen pixels: another editor's change this close to a click conflicts with it
const GAP_RADIUS_PX = 14; // in screen pixels
const MIN_AREA_PER_TREE_PX = 500; // in square screen pixels: with less, a click is ambiguous

/** @param {string} text @param {string | number} key */
export const addKeyHint = (text, key) => [text, " ", h("kbd", { "aria-hidden": "true" }, key)];

/**
 * @param {string} path @param {import("../map/viewer.js").Viewer} viewer @param {Api.Standing} review
 * @param {EditorHooks} hooks @param {AbortSignal} signal
 */
export function createEditor(path, viewer, review, hooks, signal) {
  let activeTool = TOOLS.toggle;
  let activeSpecies = Object.entries(review.counts).sort(([, first], [, second]) => second - first)[0][0];
  /** The tree that the first click of a move selected. @type {TreeState | null} */
  let treeToMove = null;
  /** Species that were typed here, which may have no tree yet. @type {Set<string>} */
  const typedSpecies = new Set();
  const [toolbar, palette, errorArea, status] = [h("div.row"), h("div.row"), h("div"), h("small", { role: "status" })];
  const undoButton = createButton(addKeyHint("Undo", "U"), undoEdit, { repeatable: true });
  const queue = new SaveQueue(path, viewer, review, { fetchTrees: hooks.fetchTrees, onReview, onStatus });

  const preventUnload = (/** @type {Event} */ event) => event.preventDefault();
  // The checker shows no gaps.
  const tools = Object.values(TOOLS).filter((tool) => tool !== TOOLS.gap || viewer.crowns?.gaps.length);
  const listSpecies = () => [...new Set([...queue.review.species.map(({ name }) => name), ...typedSpecies])];

  function onReview() {
    viewer.crowns.updateColours(queue.review.species);
    viewer.redrawCrowns();
    renderTools();
    hooks.onReview();
  }

  /** @param {number} pendingCount @param {Error | null} [error] Null clears the previous error. */
  function onStatus(pendingCount, error) {
    if (pendingCount) addEventListener("beforeunload", preventUnload);
    else removeEventListener("beforeunload", preventUnload);
    if (error !== undefined) setChildren(errorArea, error && createAlert(error.message));
    if (error) showToast(error.message, "error"); // the editor may have been closed during the save
    setChildren(status, pendingCount ? "Saving…" : !errorArea.hasChildNodes() && "Everything is saved.");
    undoButton.ariaDisabled = queue.undoStack.length ? null : "true";
  }

  function renderTools() {
    /** @type {(content: Child, pressed: boolean, action: () => void) => Node} */
    const createToggle = (content, pressed, action) =>
      createButton(content, action, { "aria-pressed": String(pressed), repeatable: true });
    const toolButtons = tools.map((tool) =>
      createToggle(addKeyHint(tool.label, tool.key.toUpperCase()), tool === activeTool, () => selectTool(tool)),
    );
    const speciesButtons = listSpecies().map((name, index) => {
      const swatch = createSwatch(queue.review.species[index]?.colour ?? "#fff");
      const label = index < 9 ? addKeyHint(name, index + 1) : name;
      return createToggle([swatch, label], name === activeSpecies, () => selectSpecies(name));
    });
    const hint = h("small", activeTool.hint);
    if (activeTool === TOOLS.rename && hooks.getPatchBox)
      hint.append(" ", createButton(`Name all in the frame ${activeSpecies}`, renameAll, { class: "link" }));
    setChildren(toolbar, toolButtons, hint);
    setChildren(palette, speciesButtons);
  }

  /** @param {typeof activeTool} tool */
  function selectTool(tool) {
    [activeTool, treeToMove] = [tool, null];
    renderTools();
  }

  /** @param {string} name */
  function selectSpecies(name) {
    if (!listSpecies().includes(name)) typedSpecies.add(name);
    activeSpecies = name;
    renderTools();
  }

  /** @param {Point[]} points */
  function getScope(...points) {
    return points.map((point) => getBoxAround(point, CONFLICT_RADIUS_PX / viewer.viewport.transform.scale));
  }

  /**
   * Queues edits as one request and one undo step. `planEdits` runs after the operations before it have been saved.
   * @param {Box[]} scope @param {() => Api.Change[]} planEdits
   */
  function enqueueEdits(scope, planEdits) {
    queue.enqueue(async () => {
      const edits = planEdits();
      if (!edits.length) return;
      const { ids } = await queue.saveChange("POST", "edits", { edits });
      const trees = edits.map(({ op, x, y, species }, index) => {
        const [id, before] = [ids[index], viewer.crowns.findById(ids[index])];
        const centre = x === undefined ? before.centre : [x, y];
        const after = { centre, size: before?.size ?? [0, 0], species: species ?? before.species };
        viewer.crowns.setState(id, op === "remove" ? null : after);
        return { id, before };
      });
      queue.undoStack.push({ scope, trees });
      onReview();
    }, scope);
  }

  /** @param {(TreeState | null)[]} trees @param {string} species @returns {Api.Change[]} */
  function planRenames(trees, species) {
    return trees.filter((tree) => tree && tree.species !== species).map(({ id }) => ({ op: "rename", id, species }));
  }

  /** @param {Point} point @param {string} species */
  function renameTreeAt(point, species) {
    enqueueEdits(getScope(point), () => planRenames([viewer.findTree(point)], species));
  }

  /** @param {Point} point */
  function removeGapAt([x, y]) {
    const getDistance = (/** @type {Api.Gap} */ gap) => Math.hypot(gap.x - x, gap.y - y);
    const radius = GAP_RADIUS_PX / viewer.viewport.transform.scale;
    const near = viewer.crowns.gaps.filter((gap) => getDistance(gap) < radius);
    const [gap] = near.sort((first, second) => getDistance(first) - getDistance(second));
    if (!gap) return;
    const scope = getScope([gap.x, gap.y]);
    queue.enqueue(async () => {
      await queue.saveChange("POST", "gaps", { op: "remove", x: gap.x, y: gap.y });
      viewer.crowns.gaps = viewer.crowns.gaps.filter((other) => other !== gap);
      queue.undoStack.push({ scope, trees: [], gap });
      onReview();
    }, scope);
  }

  function renameAll() {
    const species = activeSpecies;
    enqueueEdits([hooks.getPatchBox()], () => planRenames(viewer.crowns.getStatesInPatch(), species));
  }

  /**
   * A click means what it meant over the trees that were shown: a removal never becomes an addition, nor the reverse,
   * whatever has been saved before its turn.
   * @param {Point} point
   */
  function onTap(point) {
    const { canvas, visibleBox } = viewer.viewport;
    if (viewer.crowns.findInBox(visibleBox).length * MIN_AREA_PER_TREE_PX > canvas.clientWidth * canvas.clientHeight)
      return viewer.setCaption("Zoom in to correct trees.");
    const [[x, y], species, tree] = [point.map(Math.round), activeSpecies, viewer.findTree(point)];
    /** @type {(change: Api.Change) => () => Api.Change[]} */
    const planIfListed = (change) => () => (viewer.crowns.findById(change.id) ? [change] : []);
    if (activeTool === TOOLS.gap) {
      removeGapAt(point);
    } else if (activeTool === TOOLS.rename) {
      renameTreeAt(point, species);
    } else if (activeTool === TOOLS.toggle) {
      if (tree) enqueueEdits(getScope(tree.centre), planIfListed({ op: "remove", id: tree.id }));
      else enqueueEdits(getScope(point), () => (viewer.findTree(point) ? [] : [{ op: "add", x, y, species }]));
    } else if (treeToMove) {
      enqueueEdits(getScope(treeToMove.centre, point), planIfListed({ op: "move", id: treeToMove.id, x, y }));
      treeToMove = null;
    } else if (tree) {
      treeToMove = tree;
      viewer.setCaption("Now click where it should be.");
    }
  }

  function undoEdit() {
    queue.enqueue(async () => {
      const last = queue.undoStack.at(-1);
      if (!last) return;
      if (last.gap) await queue.saveChange("POST", "gaps", { op: "restore", x: last.gap.x, y: last.gap.y });
      else await queue.saveChange("POST", "undo", { count: last.trees.length });
      queue.undoStack.pop();
      for (const { id, before } of last.trees) viewer.crowns.setState(id, before);
      onReview();
    }, queue.undoStack.at(-1)?.scope);
  }

  /** Over a tree, a species' key renames it. Elsewhere it selects the species. @param {string} species */
  function onSpeciesKey(species) {
    const point = viewer.viewport.cursor;
    if (point && viewer.findTree(point)) renameTreeAt(point, species);
    else selectSpecies(species);
  }

  /** @param {KeyboardEvent} event */
  function onKeyDown(event) {
    const [key, hasModifier] = [event.key.toLowerCase(), event.ctrlKey || event.metaKey];
    const isTyping = /** @type {Element} */ (event.target).closest("input:not([type=range]), select, dialog");
    if (event.repeat || event.altKey || isTyping) return;
    const tool = tools.find((candidate) => candidate.key === key);
    const species = listSpecies()[Number(key) - 1];
    if (key === (hasModifier ? "z" : "u")) undoEdit();
    else if (hasModifier) return;
    else if (tool) selectTool(tool);
    else if (species) onSpeciesKey(species);
    else if (hooks.shortcuts?.[key]) hooks.shortcuts[key]();
    else return;
    event.preventDefault();
  }

  /** @param {SubmitEvent} event */
  function addSpecies(event) {
    event.preventDefault();
    const typed = speciesInput.value.normalize().trim().replace(/\s+/g, " ");
    if (typed) selectSpecies(listSpecies().find((name) => name.toLowerCase() === typed.toLowerCase()) ?? typed);
    speciesInput.value = "";
    viewer.focusCanvas();
  }

  /** Must be called when the viewer shows other trees, with their revision. @param {number} revision */
  function resetState(revision) {
    treeToMove = null;
    queue.resetState(revision);
  }

  const speciesInput = createInput("species", { maxlength: 100, placeholder: "Another species", autocomplete: "off" });
  speciesInput.ariaLabel = speciesInput.placeholder;
  const speciesForm = h("form.species-form", { onsubmit: addSpecies }, speciesInput, h("button", "Use"));
  addEventListener("keydown", onKeyDown, { signal });
  viewer.setTapHandler(onTap);
  signal.addEventListener("abort", () => viewer.setTapHandler(null));
  renderTools();
  onStatus(0, null);
  const footer = h("div.row.spread", undoButton, status);
  return { element: h("div.stack.editor", errorArea, toolbar, palette, speciesForm, footer), queue, resetState };
}
