// The URL fragment holds a page's state, as in #/surveys/ID?confidence=0.5, so that reload, Back and links restore it.

export function parseRoute(hash = location.hash) {
  const [, section, id, query] = hash.match(/^#\/(\w+)(?:\/([\w-]+))?(?:\?(.*))?$/) ?? [];
  return { section, id, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Builds a fragment. Falsy values other than 0 are omitted. @param {string} path @param {Query} query */
export function buildLink(path, query = {}) {
  const entries = Object.entries(query).filter(([, value]) => value || value === 0);
  const search = String(new URLSearchParams(entries.map(([name, value]) => [name, String(value)])));
  return `#/${path}${search && `?${search}`}`;
}

/**
 * Returns a function that merges changes into the fragment's query without a navigation, until `signal` aborts.
 * @param {string} path @param {Query} query @param {AbortSignal} signal
 */
export function createQueryUpdater(path, query, signal) {
  const current = { ...query };
  return (/** @type {Query} */ change) => {
    const hash = buildLink(path, Object.assign(current, change));
    if (!signal.aborted && location.hash !== hash) history.replaceState(null, "", hash);
  };
}

/**
 * Calls `listener` when the user returns from another tab, window or site, where they may have changed the data.
 * @param {() => unknown} listener @param {AbortSignal} signal
 */
export function addReturnListener(listener, signal) {
  addEventListener("focus", listener, { signal });
  document.addEventListener("visibilitychange", () => document.hidden || listener(), { signal });
}
