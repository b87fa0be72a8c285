// Form controls, forms and dialogs.

import { createAlert } from "./components.js";
import { h, setChildren } from "./dom.js";
import { findParameters, LABELS, substituteLabels } from "./labels.js";

/** @typedef {HTMLInputElement | HTMLSelectElement} Control */

const DELETED_SUFFIX = " (deleted)";
let fieldCount = 0;

/** @param {Child} label @param {HTMLElement} control @param {Child} [hint] */
export function createField(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  const description = hint && h("small", { id: `${control.id}-hint` }, hint);
  if (description) control.setAttribute("aria-describedby", description.id);
  return h("div.field", h("label", { for: control.id }, label), control, description);
}

/** For a parameter in `LABELS`. @param {string} parameter @param {HTMLElement} control @param {Child} [hint] */
export function createParameterField(parameter, control, hint) {
  control.dataset.parameter = parameter;
  return createField(LABELS[parameter], control, hint);
}

/** @param {string} name @param {Attributes} [attributes] */
export const createInput = (name, attributes) => h("input", { name, ...attributes });
/** @param {string} name @param {Attributes} [attributes] */
export const createNumberInput = (name, attributes) => h("input", { name, type: "number", step: "any", ...attributes });

/** @param {string} name @param {SelectOption[]} options @param {Attributes} [attributes] */
export function createSelect(name, options, attributes) {
  const select = h("select", { name, ...attributes });
  select.addEventListener("change", () => select.setCustomValidity(select.selectedOptions[0].dataset.error ?? ""));
  return setOptions(select, options);
}

/**
 * Replaces the options and keeps `selected` selected. If it is no longer among them, it stays in the list, marked as
 * deleted, and makes the form invalid: another option is never selected in its place.
 * @param {HTMLSelectElement} select @param {SelectOption[]} options
 */
export function setOptions(select, options, selected = select.value) {
  const elements = options.map(([value, text]) => h("option", { value }, text));
  if (selected && !options.some(([value]) => value === selected)) {
    const previous = [...select.options].find(({ value }) => value === selected);
    const name = previous?.text.replace(DELETED_SUFFIX, "") ?? "Your earlier choice";
    const error = `${name} has been deleted. Choose another.`;
    elements.unshift(h("option", { value: selected, "data-error": error }, name, DELETED_SUFFIX));
  }
  // Replacing the options closes an open list, so it is done only on a change.
  const isSame = elements.length === select.length && elements.every((node, at) => node.isEqualNode(select.item(at)));
  if (!isSame) setChildren(select, elements);
  const index = elements.findIndex(({ value }) => value === selected);
  select.selectedIndex = Math.max(index, 0);
  select.setCustomValidity(elements[index]?.dataset.error ?? "");
  return select;
}

/** @param {string} label @param {(checked: boolean) => void} onChange */
export function createCheckbox(label, onChange, checked = false) {
  const input = h("input", { type: "checkbox", checked, onchange: (event) => onChange(event.target.checked) });
  return h("label.row", input, label);
}

/** Returns the values of the fields that are not empty. @type {(form: HTMLFormElement) => FormValues} */
export function getFormValues(form) {
  const entries = [...new FormData(form)].filter(([, value]) => (value instanceof File ? value.name : value));
  return Object.fromEntries(entries);
}

/** Maps each API parameter to the control that sets it. @param {HTMLFormElement} form */
function getControls(form) {
  const controls = /** @type {Control[]} */ ([...form.querySelectorAll(".field > :is(input, select)")]);
  return new Map(controls.map((control) => [control.dataset.parameter ?? control.name, control]));
}

/**
 * Shows `message` under `control`, until the next input or submission.
 * @param {Control} control @param {string} message
 */
function showFieldError(control, message) {
  const alert = h("p.field-error", { role: "alert", id: `${control.id}-error` }, message);
  control.after(alert);
  control.ariaInvalid = "true";
  control.setAttribute("aria-errormessage", alert.id);
  control.closest("details")?.setAttribute("open", "");
}

/** @param {Element} parent */
function clearFieldErrors(parent) {
  for (const alert of parent.querySelectorAll(".field-error")) alert.remove();
  for (const control of parent.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
}

/**
 * Shows each control's validation message beside it, and returns whether there is none.
 * @param {HTMLFormElement} form
 */
export function validateForm(form) {
  clearFieldErrors(form);
  const invalid = /** @type {Control[]} */ ([...form.querySelectorAll(".field > :invalid")]);
  for (const control of invalid) {
    const format = control.validity.patternMismatch ? ` ${control.title}` : "";
    showFieldError(control, `${control.labels[0].textContent}: ${control.validationMessage}${format}`);
  }
  invalid[0]?.focus();
  return invalid.length === 0;
}

/**
 * An error from `onSubmit` is shown beside the field of its parameter, or else above the submit button.
 * @param {string} submitLabel @param {(values: FormValues, form: HTMLFormElement) => unknown} onSubmit
 * @param {Child[]} children
 */
export function createForm(submitLabel, onSubmit, ...children) {
  const button = h("button.primary", submitLabel);
  const errorArea = h("div");
  /** @param {Error & {parameter?: string}} error */
  function showError(error) {
    const controls = getControls(form);
    const labels = Object.fromEntries([...controls].map(([name, control]) => [name, control.labels[0].textContent]));
    const message = substituteLabels(error.message, labels);
    const control = controls.get(error.parameter ?? findParameters(error.message, labels)[0]);
    if (!control?.closest(".field:not([hidden])")) return setChildren(errorArea, createAlert(message));
    showFieldError(control, substituteLabels(message));
    control.focus();
  }
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would drop the keyboard focus
    setChildren(errorArea);
    try {
      if (validateForm(form)) await onSubmit(getFormValues(form), form);
    } catch (error) {
      showError(error);
    }
    button.ariaDisabled = null;
  }
  const form = h("form", { onsubmit, novalidate: true }, children, errorArea, button);
  form.oninput = ({ target }) => clearFieldErrors(/** @type {Element} */ (target).parentElement);
  return form;
}

/**
 * Opens a form in a modal dialog, which closes when `onSubmit` succeeds.
 * @param {string} title @param {string} submitLabel @param {(values: FormValues) => Promise<unknown>} onSubmit
 * @param {Child[]} children
 */
export function openDialog(title, submitLabel, onSubmit, ...children) {
  const closeDialog = () => dialog.close();
  const form = createForm(submitLabel, (values) => onSubmit(values).then(closeDialog), h("h2", title), children);
  form.append(h("div.row", h("button", { type: "button", onclick: closeDialog }, "Go back"), form.lastChild));
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
