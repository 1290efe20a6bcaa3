// Light or dark: the system's choice, unless the user has made one.

import { iconButton } from "./controls.js";
import { fill } from "./dom.js";
import { icon } from "./icons.js";

const KEY = "hutch.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const ofSystem = () => (systemIsDark.matches ? "dark" : "light");

/** Fires `change` once the page has its new colours. */
export const theme = new EventTarget();

function apply() {
  root.dataset.theme = localStorage.getItem(KEY) ?? ofSystem();
  theme.dispatchEvent(new Event("change"));
}

function toggle() {
  const next = root.dataset.theme === "dark" ? "light" : "dark";
  if (next === ofSystem()) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, next);
  apply();
}

export function themeButton(signal) {
  const node = iconButton("Switch between light and dark", "moon", toggle);
  const draw = () => fill(node, icon(root.dataset.theme === "dark" ? "sun" : "moon"));
  theme.addEventListener("change", draw, { signal });
  draw();
  return node;
}

systemIsDark.addEventListener("change", apply);
apply();
