// Modal dialogs. The browser keeps the focus inside one, closes it on Escape, and gives the focus back.

import { complain, working } from "./controls.js";
import { el } from "./dom.js";

export function dialog(title, ...content) {
  const attributes = { "aria-label": title, onclose: () => node.remove() };
  const node = el("dialog", attributes, el("h2", {}, title), ...content);
  document.getElementById("app").append(node);
  node.showModal();
  return node;
}

/** Ask before `action`, which gets the fields' values. If it fails the dialog stays, with what was typed. */
export function ask({ title, text, fields = [], verb, danger = false }, action) {
  const problem = el("p.problem", { role: "alert" });
  const submit = el(`button.button.${danger ? "danger" : "primary"}`, {}, verb);
  const cancel = el("button.button", { type: "button", onclick: () => node.close() }, "Cancel");
  const onsubmit = (event) => {
    event.preventDefault();
    const act = async () => {
      await action(Object.fromEntries(new FormData(form)));
      node.close();
    };
    working(submit, act, (error) => (node.open ? (problem.textContent = error.message) : complain(error)));
  };
  const form = el("form", { onsubmit }, el("p", {}, text), fields, problem, el("footer", {}, cancel, submit));
  const node = dialog(title, form);
}

export function field(label, control, hint) {
  return el("label.field", {}, el("span", {}, label), control, hint && el("small", {}, hint));
}
