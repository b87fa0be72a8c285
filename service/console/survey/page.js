// The page of one survey: its progress, and then its result or its checker.

import { getJson } from "../api.js";
import { createAlert, createCard } from "../components.js";
import { h, setChildren } from "../dom.js";
import { renderChecker } from "../review/checker.js";
import * as tasks from "../tasks.js";
import { renderComparison } from "./comparison.js";
import { renderResult } from "./result.js";

const VIEWS = new Map([
  ["check", renderChecker],
  ["compare", renderComparison],
]);

/** @param {HTMLElement} root @param {PageContext} context */
export async function renderSurvey(root, context) {
  const isChecking = context.query.view === "check";
  /** @param {[Api.Job, Api.Capacity]} data */
  function renderData([job, capacity]) {
    const endButton = tasks.createEndButton("jobs", job, (deleted) =>
      deleted ? location.assign("#/surveys") : refresh(),
    );
    const listLink = h("a", { href: "#/surveys" }, "All surveys");
    const retryLink = h("p", h("a.button", { href: "#/surveys" }, "Start a new survey"));
    const body = h("div.stack");
    setChildren(root, tasks.createTaskHeader(job.name, job, listLink, !isChecking && endButton), body);
    if (job.state === "done")
      (VIEWS.get(context.query.view) ?? renderResult)(body, job, context).catch(context.showError);
    else if (job.state === "failed") setChildren(body, createAlert(`No trees were counted. ${job.error}`), retryLink);
    else if (job.state === "cancelled")
      setChildren(body, h("p.notice", "This survey was cancelled, and has no result."), retryLink);
    else {
      const note = h("p.muted", "You can close this page: the survey goes on, and will be in your list.");
      const card = createCard("Counting trees", tasks.createStateBadge(job), tasks.createProgressBar(job), note);
      setChildren(body, tasks.createWorkerNotice(capacity.job_workers, "count trees"), card);
    }
    return tasks.isUnfinished(job) || null;
  }
  const loadData = () => Promise.all([getJson(`jobs/${context.id}`), getJson("capacity")]);
  const refresh = await tasks.startPolling(context, loadData, renderData);
}
