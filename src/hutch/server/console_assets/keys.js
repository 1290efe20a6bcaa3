// The keyboard: shortcuts, and arrow keys within lists.

import { dialog } from "./dialogs.js";
import { el } from "./dom.js";
import { TABS } from "./places.js";
import { go, route } from "./routes.js";
import { typeAhead } from "./views/terminal.js";

const SHORTCUTS = [
  ["Filter the Computers", "/"],
  ["New Computer", "N"],
  ["All Computers", "H"],
  ["A Computer's tabs", "1", "…", "9"],
  ["Move in a list", "↑", "↓"],
  ["Leave the terminal", "Ctrl", ","],
  ["These shortcuts", "?"],
];

export function showShortcuts() {
  const keys = (names) => names.map((name) => (name === "…" ? name : el("kbd", {}, name)));
  const list = SHORTCUTS.flatMap(([what, ...names]) => [el("dt", {}, what), el("dd", {}, keys(names))]);
  const close = el("button.button", { onclick: () => node.close() }, "Close");
  const node = dialog("Keyboard shortcuts", el("dl.shortcuts", {}, list), el("footer", {}, close));
}

/** Within an element marked `data-list`, move the focus among those marked `data-stop`. */
function moveInList(event) {
  const stops = [...(event.target.closest("[data-list]")?.querySelectorAll("[data-stop]") ?? [])];
  const at = stops.indexOf(event.target);
  const next = at < 0 ? null : stops[at + (event.key === "ArrowDown" ? 1 : -1)];
  next?.focus();
  if (next) event.preventDefault();
}

function actionOf(key) {
  const { name } = route();
  const tab = Object.keys(TABS)[key - 1];
  if (name && tab) {
    return () => {
      go(name, tab);
      document.querySelectorAll(".tabs a")[key - 1]?.focus();
    };
  }
  const filter = () => document.querySelector("[name=filter]").focus();
  const create = () => document.querySelector(".sidebar header .button:not([hidden])")?.click();
  return { "/": filter, n: create, h: () => go(), "?": showShortcuts }[key];
}

export function listenForKeys(signal) {
  const onKey = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.key === "ArrowDown" || event.key === "ArrowUp") return moveInList(event);
    if (route().tab === "terminal" && event.target.matches("body, main")) return typeAhead(event);
    const action = !event.target.closest("input, textarea, select") && actionOf(event.key);
    if (!action) return;
    event.preventDefault();
    action();
  };
  document.addEventListener("keydown", onKey, { signal });
}
