// Creating and updating elements. Strings become text nodes: the console never parses HTML.

/** @type {(children: any[]) => (Node | string)[]} */
const flattenChildren = (children) => children.flat(Infinity).filter((child) => child || child === 0);

/**
 * Creates an element in hyperscript notation: h("a.button", {href}, "text"). Attributes named on* are listeners.
 * @type {<Selector extends string>(selector: Selector, ...children: (Attributes | Child)[]) => ElementOf<Selector>}
 */
export function h(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classNames);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if ((value ?? false) !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flattenChildren(children));
  return /** @type {any} */ (element);
}

/**
 * Replaces an element's children. Keyboard focus and open `details` are restored on the equivalent new elements.
 * @template {Element} T @param {T} parent @param {Child[]} children
 */
export function setChildren(parent, ...children) {
  const focused = document.activeElement;
  const findFocused = focused !== parent && parent.contains(focused) && createLocator(parent, focused);
  const openSummaries = [...parent.querySelectorAll("details[open] > summary")];
  const summaryLocators = openSummaries.map((summary) => createLocator(parent, summary));
  parent.replaceChildren(...flattenChildren(children));
  for (const findSummary of summaryLocators) findSummary()?.parentElement.setAttribute("open", "");
  if (findFocused) findFocused()?.focus({ preventScroll: true });
  return parent;
}

/**
 * Returns a function that finds the descendant of `parent` with the tag, name and index that `target` has now.
 * @type {(parent: Element, target: Element) => () => HTMLElement | undefined}
 */
function createLocator(parent, target) {
  const getName = (/** @type {Element} */ element) => element.getAttribute("aria-label") ?? element.textContent;
  const name = getName(target);
  const findMatches = () => [...parent.querySelectorAll(target.localName)].filter((match) => getName(match) === name);
  const index = findMatches().indexOf(target);
  return () => /** @type {HTMLElement} */ (findMatches()[index]);
}
