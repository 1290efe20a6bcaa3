// Modal dialogs. The browser keeps the focus inside one, closes it on Escape, and gives the focus back.

import { complain, working } from "./controls.js";
import { el } from "./dom.js";
import { attempts } from "./once.js";

export function dialog(title, ...content) {
  const attributes = { "aria-label": title, onclose: () => node.remove() };
  const node = el("dialog", attributes, el("h2", {}, title), ...content);
  document.getElementById("app").append(node);
  node.showModal();
  return node;
}

/** For when what they ask about has left the screen. */
export function closeDialogs() {
  for (const node of document.querySelectorAll("dialog")) node.close();
}

/** Say what is wrong with a field, at that field. */
function object(control, text) {
  const folded = control.closest("details");
  if (folded) folded.open = true;
  control.closest(".field").append(el("p.problem.objection", { role: "alert" }, text));
  if (control.form.querySelectorAll(".objection").length === 1) control.focus();
}

/** The field that an error is about, and the error in plain words. The host names a key as `$.limits.cpus`. */
function fieldOf(error, form) {
  const [, words, path] = /^(.*) - at `\$\.([\w.]+)/s.exec(error.message) ?? [];
  const name = error.field ?? path?.split(".").findLast((key) => form.elements.namedItem(key));
  const control = name && form.elements.namedItem(name);
  if (!control?.closest(".field")) return [];
  const said = words
    ?.replace(/`(int|float)`/, "a number")
    .replace("`str`", "a text")
    .replace(/`array`|`object`/, "a list");
  return [control, said ? `${said.replace("<=", "up to").replace(">=", "from")}.` : error.message];
}

/**
 * Ask before `action(values, id)`. If it fails the dialog stays, with what was typed, and `id` is as in `attempts`.
 * Once it has begun it cannot be taken back, so it cannot be cancelled either.
 */
export function ask({ title, text, fields = [], verb, danger = false }, action) {
  const attempt = attempts();
  const problem = el("p.problem", { role: "alert" });
  const submit = el(`button.button.${danger ? "danger" : "primary"}`, {}, verb);
  const cancel = el("button.button", { type: "button", onclick: () => node.close() }, "Cancel");

  function setBusy(isBusy) {
    cancel.disabled = isBusy;
    node.setAttribute("closedby", isBusy ? "none" : "closerequest");
  }

  async function act() {
    const values = Object.fromEntries(new FormData(form));
    setBusy(true);
    await attempt(values, (id) => action(values, id)).finally(() => setBusy(false));
    node.close();
  }

  function onError(error) {
    const [control, words] = fieldOf(error, form);
    if (!node.open) complain(error);
    else if (control) object(control, words);
    else problem.textContent = error.message;
  }

  function onsubmit(event) {
    event.preventDefault();
    problem.textContent = "";
    for (const earlier of form.querySelectorAll(".objection")) earlier.remove();
    const invalid = [...form.elements].filter((control) => control.willValidate && !control.validity.valid);
    for (const control of invalid) object(control, control.validationMessage);
    if (!invalid.length) working(submit, act, onError);
  }

  const content = [el("p", {}, text), ...fields, problem, el("footer", {}, cancel, submit)];
  const form = el("form", { onsubmit, novalidate: true }, content);
  const node = dialog(title, form);
  node.addEventListener("cancel", (event) => cancel.disabled && event.preventDefault());
}

export function field(label, control, hint) {
  return el("label.field", {}, el("span", {}, label), control, hint && el("small", {}, hint));
}
