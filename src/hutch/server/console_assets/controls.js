// The small parts that views are made of.

import { ApiError } from "./api.js";
import { el } from "./dom.js";
import { icon } from "./icons.js";
import { attempts } from "./once.js";
import { remember, route } from "./routes.js";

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
    dispatchEvent(new Event("acted"));
  }
}

/** `action` gets an id, as in `attempts`. The second click of a double click may have found another button here. */
export function button(label, picture, action, look = "") {
  const attempt = attempts();
  const onclick = (event) => event.detail < 2 && working(node, () => attempt(null, action));
  const node = el(`button.button${look}`, { type: "button", onclick }, picture && icon(picture), label);
  return node;
}

export function iconButton(label, picture, action) {
  return Object.assign(button("", picture, action, ".bare"), { ariaLabel: label, title: label });
}

/**
 * A form of one line, for `action(values, id)`, with an id as in `attempts`. What is typed outlasts a change of tab and
 * a reload. It is cleared if the action succeeds and nothing was typed since.
 */
export function lineForm(inputs, label, action) {
  const { name, tab, page } = route();
  const key = `hutch.draft ${name ?? page} ${tab} ${label}`;
  const attempt = attempts(`${key} sent`);
  const submit = el("button.button", {}, label);
  const values = () => Object.fromEntries(new FormData(form));
  const onsubmit = (event) => {
    event.preventDefault();
    working(submit, async () => {
      const sent = values();
      await attempt(sent, (id) => action(sent, id));
      if (JSON.stringify(values()) !== JSON.stringify(sent)) return;
      form.reset();
      fitAll();
      sessionStorage.removeItem(key);
    });
  };
  const oninput = () => sessionStorage.setItem(key, JSON.stringify(values()));
  const form = el("form.line-form", { onsubmit, oninput }, inputs, submit);
  for (const [name, value] of Object.entries(JSON.parse(sessionStorage.getItem(key)) ?? {})) form[name].value = value;
  const fitAll = () => form.querySelectorAll("textarea").forEach(fitRows);
  fitAll();
  return form;
}

const PLAIN = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

export const input = (name, label, attributes = {}) =>
  el("input", { name, "aria-label": label, ...PLAIN, ...attributes });

/** A filter whose text the address holds, as `q`. */
export function filterBox(label, placeholder, onChange, attributes = {}) {
  const oninput = () => {
    remember({ q: node.value });
    onChange();
  };
  const value = route().query.get("q");
  const node = input("narrow", label, { type: "search", placeholder, value, oninput, ...attributes });
  return node;
}

function fitRows(area) {
  area.rows = Math.min(area.value.split("\n").length, 12);
}

/** It is as high as its text. */
export function textarea(name, label, attributes = {}, text = "") {
  const oninput = () => fitRows(node);
  const node = el("textarea.mono", { name, "aria-label": label, oninput, ...PLAIN, ...attributes }, text);
  fitRows(node);
  return node;
}

/** For a `lineForm`. An `input` would join pasted lines into one, which is another command. Shift+Enter adds a line. */
export function commandBox(placeholder) {
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    node.form.requestSubmit();
  };
  const node = textarea("command", "Command", { required: true, placeholder, onkeydown });
  return node;
}

export const NAME = {
  pattern: "[a-z0-9][a-z0-9\\-]{0,62}",
  title: "Up to 63 lower-case letters, digits and dashes, with no dash first.",
};

export const badge = (text, tone = "plain") => el("span.badge", { "data-tone": tone }, text);

/** A badge for what may change by itself. It loses its colour, and says "was", while the page is stale. */
export const liveBadge = (text, tone = "plain") => el("span.badge.live", { "data-tone": tone }, text);

export const stateBadge = (state) =>
  state === "awake" ? liveBadge("Awake", "good") : liveBadge(state === "paused" ? "Paused" : "Asleep");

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
