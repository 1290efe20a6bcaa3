// The keyboard: shortcuts, and arrow keys within lists.

import { dialog } from "./dialogs.js";
import { el } from "./dom.js";
import { TABS, go, route } from "./routes.js";
import { askForComputer } from "./views/create.js";

const SHORTCUTS = [
  ["Filter the Computers", "/"],
  ["New Computer", "N"],
  ["All Computers", "H"],
  ["A Computer's tabs", "1", "…", "6"],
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
  if (name && TABS[key - 1]) {
    return () => {
      go(name, TABS[key - 1]);
      document.querySelectorAll(".tabs a")[key - 1]?.focus();
    };
  }
  const filter = () => document.querySelector("[name=filter]").focus();
  return { "/": filter, n: askForComputer, h: () => go(), "?": showShortcuts }[key];
}

export function listenForKeys(signal) {
  const onKey = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.key === "ArrowDown" || event.key === "ArrowUp") return moveInList(event);
    const action = !event.target.closest("input, textarea, select") && actionOf(event.key);
    if (!action) return;
    event.preventDefault();
    action();
  };
  document.addEventListener("keydown", onKey, { signal });
}
