// The router: it selects a page from the URL fragment and the user's role.

import { session } from "./api.js";
import { createAlert, createButton, showToast } from "./components.js";
import { h, setChildren } from "./dom.js";
import { renderAccount } from "./pages/account.js";
import { renderLogs } from "./pages/logs.js";
import { renderModels } from "./pages/models.js";
import { renderRun } from "./pages/run.js";
import { renderSignIn } from "./pages/sign-in.js";
import { renderTraining } from "./pages/training.js";
import { renderUsers } from "./pages/users.js";
import { waitForSaves } from "./review/save-queue.js";
import { createQueryUpdater, parseRoute } from "./route.js";
import { fetchUser, watchSession } from "./session.js";
import { renderSurveys } from "./survey/list.js";
import { renderSurvey } from "./survey/page.js";

/** @typedef {(root: HTMLElement, context: PageContext) => Promise<void>} Page */
/** @type {Record<string, {title: string, page: Page, detailPage?: Page, adminOnly?: boolean}>} */
const SECTIONS = {
  surveys: { title: "Surveys", page: renderSurveys, detailPage: renderSurvey },
  models: { title: "Models", page: renderModels, adminOnly: true },
  training: { title: "Training", page: renderTraining, detailPage: renderRun, adminOnly: true },
  logs: { title: "Logs", page: renderLogs, adminOnly: true },
  users: { title: "Users", page: renderUsers, adminOnly: true },
  account: { title: "Account", page: renderAccount },
};
const RETRY_DELAY_MS = 5000;
let pageController = new AbortController();
let currentSection = "";

/** Renders the navigation bar. Returns the section to show, or undefined if nobody is signed in. */
function renderNavigation() {
  const allowed = Object.keys(SECTIONS).filter(
    (name) => session.user && (!SECTIONS[name].adminOnly || session.user.role === "admin"),
  );
  const section = allowed.find((name) => name === parseRoute().section) ?? allowed[0];
  const links = allowed.map((name) =>
    h("a", { href: `#/${name}`, "aria-current": name === section && "page" }, SECTIONS[name].title),
  );
  setChildren(document.querySelector("nav"), links);
  document.title = section ? `${SECTIONS[section].title} · crowncount` : "crowncount";
  return section;
}

async function renderRoute() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();

  // Each navigation has its own root, so that a late response cannot render over the next page.
  const root = h("div.stack", h("p.muted", "Loading…"));
  setChildren(document.querySelector("main"), root).focus({ preventScroll: true });
  scrollTo(0, 0);
  /** @param {Error & {status?: number, parameter?: string}} error */
  function showError(error) {
    if (error instanceof TypeError) reportError(error); // a bug in the console, whose stack trace is needed
    const isOutage = error.status === 0 || error.status > 500;
    const backLink = h("a", { href: `#/${currentSection ?? ""}` }, "Back to the list");
    const message = error.parameter ? "This link is incomplete or mistyped." : error.message;
    setChildren(root, createAlert(message), h("p", isOutage ? createButton("Try again", renderRoute) : backLink));
    if (isOutage) setTimeout(() => signal.aborted || renderRoute(), RETRY_DELAY_MS);
  }
  try {
    session.user ??= await fetchUser();
    await waitForSaves(); // or this page would show figures from before the previous page's last edits
    if (signal.aborted) return;
    currentSection = renderNavigation();
    const route = parseRoute();
    if (!currentSection) return await renderSignIn(root, route.section === "setup" ? route.id : undefined, onSignIn);
    const { page, detailPage = page } = SECTIONS[currentSection];
    const { id, query } = route.section === currentSection ? route : parseRoute("");
    const updateQuery = createQueryUpdater(id ? `${currentSection}/${id}` : currentSection, query, signal);
    await (id ? detailPage : page)(root, { id, query, updateQuery, signal, showError });
  } catch (error) {
    showError(error);
  }
}

/** @param {Api.SignedIn} user */
function onSignIn(user) {
  session.user = user;
  renderRoute();
}

// After a change of role, a page that is still allowed is not rendered again, so that typed input survives.
watchSession(() => {
  showToast(session.user.role === "admin" ? "You are now an administrator." : "You are no longer an administrator.");
  if (renderNavigation() !== currentSection) renderRoute();
});
addEventListener("hashchange", renderRoute);
// By default, a file that is dropped outside a file input replaces the page.
for (const type of ["dragover", "drop"])
  addEventListener(type, (event) => {
    if (!(event.target instanceof HTMLInputElement && event.target.type === "file")) event.preventDefault();
  });
renderRoute();
