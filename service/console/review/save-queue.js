// Saves one image's edits and patch states in order, with optimistic concurrency control.
//
// Every change is sent with the revision of the trees that are shown, and the service rejects it if that revision is
// stale. The queue then loads the current state and compares it with the one shown. Each queued operation has a scope:
// the boxes of the image that the user judged when they clicked. An operation whose scope contains a changed tree or
// patch is in conflict, and fails without being sent. Any other is sent again with the new revision.

import { callApi, session } from "../api.js";
import { boxesOverlap, getBoxAround } from "../map/geometry.js";

/** @import { Crowns } from "../map/crowns.js" */
/**
 * `fetchTrees` returns the stored trees and their revision. `onReview` is called after `review` has been reloaded, and
 * `onStatus` when an operation is queued or ends.
 * @typedef {{fetchTrees(): Promise<{crowns: Crowns, revision: number}>, onReview(): void,
 *   onStatus(pendingCount: number, error?: Error | null): void}} QueueHooks
 */

/** The last operation of any queue. Operations outlive their page, so all queues share one order. */
let lastOperation = Promise.resolve();

/** Resolves when every queued change has been saved or has failed. */
export const waitForSaves = () => lastOperation;

export class SaveQueue {
  /** The revision of the trees that are shown. */
  revision = 0;
  /** For each saved operation, the previous state of each tree that it changed. @type {UndoEntry[]} */
  undoStack = [];
  /** The running operation, then the waiting ones. @type {{scope: Box[], conflict?: string, dropped?: boolean}[]} */
  #pending = [];
  #path;
  #viewer;
  #hooks;
  #callApi;

  /**
   * @param {string} path @param {{crowns: Crowns, setCrowns(crowns: Crowns): void}} viewer
   * @param {Api.Standing} review @param {QueueHooks} hooks
   */
  constructor(path, viewer, review, hooks, client = callApi) {
    this.#path = path;
    this.#viewer = viewer;
    this.#hooks = hooks;
    this.#callApi = client;
    this.review = review;
  }

  /** Drops the waiting operations and the undo stack, when other trees are shown. @param {number} revision */
  resetState(revision) {
    [this.revision, this.undoStack] = [revision, []];
    this.#dropPending();
  }

  /** If an operation fails, those behind it are dropped. @param {() => unknown} operation @param {Box[]} scope */
  enqueue(operation, scope = []) {
    this.#hooks.onStatus(this.#pending.push({ scope }), null);
    lastOperation = lastOperation.then(async () => {
      let failure;
      try {
        if (!this.#pending[0].dropped) {
          this.#throwIfConflict();
          await operation();
        }
      } catch (error) {
        failure = error;
        this.#dropPending();
      }
      this.#pending.shift();
      this.#hooks.onStatus(this.#pending.length, failure);
    });
    return lastOperation;
  }

  /**
   * Sends the running operation's change, and returns the response.
   * @type {(method: string, path: string, json: object) => Promise<any>}
   */
  async saveChange(method, path, json) {
    for (;;) {
      try {
        const options = { json: { ...json, revision: this.revision } };
        const response = await this.#callApi(method, `${this.#path}/${path}`, options);
        [this.review, this.revision] = [response, response.revision];
        return response;
      } catch (error) {
        if (error.type !== "stale") throw createSaveError(error);
      }
      await this.#mergeRemoteChanges().catch((error) => Promise.reject(createSaveError(error)));
      this.#throwIfConflict();
      if (path === "undo" && !this.undoStack.length)
        throw new Error("Nothing was undone, because you have since made edits in another tab.");
    }
  }

  #dropPending() {
    for (const operation of this.#pending) operation.dropped = true;
  }

  #throwIfConflict() {
    const { conflict } = this.#pending[0];
    if (conflict) throw createSaveError({ message: `${conflict} Look again, and repeat it only if it still applies.` });
  }

  /** Shows the stored state, and marks each pending operation whose scope has changed. */
  async #mergeRemoteChanges() {
    // The trees come first: what is fetched after them can only be newer than `revision`, so no change is missed.
    const { crowns, revision } = await this.#hooks.fetchTrees();
    if (revision === this.revision) throw new Error("The survey has changed. Reload the page, and repeat it.");
    /** @type {Api.Standing} */
    const review = await this.#callApi("GET", `${this.#path}/review`);
    /** @type {Api.EditLog} */
    const { edits } = await this.#callApi("GET", `${this.#path}/edits`);
    const authors = new Set(edits.slice(this.review.edits).map(({ author }) => author));

    const changes = review.patches
      .filter(({ state }, index) => state !== (this.review.patches[index]?.state ?? "open"))
      .map(({ id, box, state, author }) => ({
        box,
        text: `${formatAuthors([author])} marked patch ${id} as ${state}`,
      }));
    const text = `${formatAuthors([...authors])} changed the trees here`;
    for (const { centre, size } of this.#viewer.crowns.findChangedTrees(crowns))
      changes.push({ box: getBoxAround(centre, Math.max(...size, 2) / 2), text });
    for (const operation of this.#pending) {
      const change = changes.find(({ box }) => operation.scope.some((scopeBox) => boxesOverlap(box, scopeBox)));
      if (change) operation.conflict ??= `${change.text} meanwhile, as is now shown.`;
    }

    // The service undoes a user's latest edits, which are no longer this tab's.
    if (authors.has(session.user.name)) this.undoStack = [];
    [this.review, this.revision] = [review, revision];
    this.#viewer.setCrowns(crowns);
    this.#hooks.onReview();
  }
}

/** @param {{message: string, status?: number}} error */
function createSaveError({ message, status }) {
  return new Error(`Your last change ${status === 0 ? "may not be" : "was not"} saved. ${message}`);
}

/** @param {string[]} authors */
function formatAuthors(authors) {
  const names = authors.map((name) => (name === session.user.name ? "You, in another tab," : name));
  return names.join(" and ") || "Somebody";
}
