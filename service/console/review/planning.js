// The dialog that plans checks: it says how many patches a precision needs and where, and draws them.

import { getJson, postJson } from "../api.js";
import { createAlert } from "../components.js";
import { h, setChildren } from "../dom.js";
import { createCheckbox, createNumberInput, createParameterField, openDialog } from "../forms.js";

const PRECISION_HINT = "The interval's limits are then this close to the estimate. Leave it empty for any interval.";
const PLOTS_HINT = "Each chosen plot gets that precision. With none chosen, the total does.";

/**
 * @param {string} path of the image @param {Api.Figures} result
 * @param {(review: Api.Standing) => unknown} onDrawn
 */
export function openPlanDialog(path, result, onDrawn) {
  const plotNames = (result.plots ?? []).filter((plot) => plot.imaged_ha > 0).map((plot) => plot.name);
  const chosenPlots = new Set();
  const precisionInput = createNumberInput("precision_percent", { value: 5, min: 0.5, max: 100, oninput: renderPlan });
  const planText = h("div", { role: "status" });
  const getTarget = () => ({ precision_percent: precisionInput.valueAsNumber || null, plots: [...chosenPlots] });
  let requestCount = 0;

  async function renderPlan() {
    const request = ++requestCount;
    planText.ariaBusy = "true";
    const content = await getJson(`${path}/plan`, getTarget()).then(
      (/** @type {Api.Plan} */ plan) => h("p.notice", plan.message),
      (error) => createAlert(error.message),
    );
    if (request !== requestCount) return;
    setChildren(planText, content);
    planText.ariaBusy = null;
  }

  const checkboxes = plotNames.map((name) =>
    createCheckbox(name, (isChecked) => {
      if (isChecked) chosenPlots.add(name);
      else chosenPlots.delete(name);
      renderPlan();
    }),
  );
  openDialog(
    "Plan the checks",
    "Draw and check",
    async () => onDrawn(await postJson(`${path}/plan`, getTarget())),
    createParameterField("precision_percent", precisionInput, PRECISION_HINT),
    plotNames.length > 0 && h("fieldset.choices", h("legend", "Plots"), h("small", PLOTS_HINT), checkboxes),
    planText,
  );
  renderPlan();
}
