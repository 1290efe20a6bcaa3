// The small parts that views are made of.

import { ApiError } from "./api.js";
import { el } from "./dom.js";
import { icon } from "./icons.js";

export function toast(message, kind = "check") {
  const node = el("div.toast", { "data-kind": kind }, icon(kind), el("span", {}, message));
  node.append(iconButton("Dismiss", "close", () => node.remove()));
  document.getElementById("toasts").append(node);
  setTimeout(() => node.remove(), kind === "alert" ? 15_000 : 4000);
}

export function complain(error) {
  if (error.name === "AbortError") return;
  if (!(error instanceof ApiError)) reportError(error);
  if (error.code !== "unauthorized") toast(error.message, "alert");
}

/** Do `action` unless `control` is still at its last one. It is not disabled meanwhile, which would drop the focus. */
export async function working(control, action, onError = complain) {
  if (control.ariaBusy === "true") return;
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    onError(error);
  } finally {
    control.ariaBusy = null;
  }
}

export function button(label, picture, action, look = "") {
  const onclick = () => working(node, action);
  const node = el(`button.button${look}`, { type: "button", onclick }, picture && icon(picture), label);
  return node;
}

export function iconButton(label, picture, action) {
  return Object.assign(button("", picture, action, ".bare"), { ariaLabel: label, title: label });
}

/** A form of one line. `action` gets its values, which are cleared if it succeeds and nothing was typed since. */
export function lineForm(inputs, label, action) {
  const submit = el("button.button", {}, label);
  const values = () => Object.fromEntries(new FormData(form));
  const onsubmit = (event) => {
    event.preventDefault();
    working(submit, async () => {
      const sent = values();
      await action(sent);
      if (JSON.stringify(values()) === JSON.stringify(sent)) form.reset();
    });
  };
  const form = el("form.line-form", { onsubmit }, inputs, submit);
  return form;
}

export function input(name, label, attributes = {}) {
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return el("input", { name, "aria-label": label, ...plain, ...attributes });
}

export const NAME = {
  pattern: "[a-z0-9][a-z0-9\\-]{0,62}",
  title: "Up to 63 lower-case letters, digits and dashes, with no dash first.",
};

export const badge = (text, tone = "plain") => el("span.badge", { "data-tone": tone }, text);

export const stateBadge = (state) =>
  state === "awake" ? badge("Awake", "good") : badge(state === "paused" ? "Paused" : "Asleep");

export const snippet = (text) => el("code.snippet", {}, text);

/** What stands in the place of a view's content when there is none. */
export function notice(picture, title, advice, ...more) {
  const mark = el("div.notice-mark", {}, icon(picture));
  return el("div.notice", {}, mark, el("h2", {}, title), el("p", {}, advice), ...more);
}

export function failure(title, error, ...more) {
  return Object.assign(notice("alert", title, error.message, ...more), { role: "alert" });
}

export function loading() {
  return el("div.loading", { role: "status", "aria-label": "Loading" }, el("i"), el("i"), el("i"));
}

export function table(columns, body) {
  const heads = columns.map((name) => el("th", { scope: "col" }, name || el("span.unseen", {}, "Actions")));
  return el("div.card.scrolls", {}, el("table", {}, el("thead", {}, el("tr", {}, heads)), body));
}

/** A place that shows `content`, or else that it is loading, is empty or could not be loaded. */
export function region(what, content, empty) {
  const node = el("div.region", {}, loading());
  const put = (child) => node.firstChild === child || node.replaceChildren(child);
  let loaded = false;
  return {
    node,
    show(hasContent) {
      loaded = true;
      put(hasContent ? content : empty);
    },
    /** While the host is away a banner says so, and what was shown stays. */
    fail(error) {
      if (loaded && ["unreachable", "host_unavailable"].includes(error.code)) return;
      if (!node.textContent.includes(error.message)) put(failure(`Could not load ${what}`, error));
    },
  };
}
