// The list of Computers that is always there.

import { button, iconButton, input } from "../controls.js";
import { el, redraw, rows } from "../dom.js";
import { icon } from "../icons.js";
import { showShortcuts } from "../keys.js";
import { address, route } from "../routes.js";
import { signOut } from "../session.js";
import { themeButton } from "../theme.js";
import { askForComputer } from "./create.js";

function matches({ name, plan }, wanted) {
  const labels = Object.entries(plan.labels).map((pair) => pair.join("="));
  return [name, ...labels].some((text) => text.toLowerCase().includes(wanted.trim().toLowerCase()));
}

function row({ name }) {
  const state = el("small");
  const link = el("a", { "data-stop": true }, el("i.dot"), el("span.cut", {}, name), state);
  const update = (computer) => {
    const [href, isShown] = [address(name, route().tab), route().name === name];
    redraw(state, [computer.state, href, isShown], () => {
      Object.assign(link, { href, ariaCurrent: isShown ? "page" : null });
      link.dataset.state = computer.state;
      return computer.state;
    });
  };
  return { node: el("li", {}, link), update };
}

export function sidebar(signal) {
  let known = [];
  const list = el("ul");
  const none = el("p.side-note");
  const total = el("small");
  const show = rows(list, (computer) => computer.name, row);
  const home = el("a", { href: "#/" }, icon("grid"), el("span.cut", {}, "All Computers"), total);
  const filter = input("filter", "Filter the Computers", {
    type: "search",
    placeholder: "Filter",
    "data-stop": true,
    oninput: () => update(known),
    onkeydown: (event) => event.key === "Enter" && list.querySelector("a")?.click(),
  });

  function update(computers) {
    const shown = (known = computers).filter((computer) => matches(computer, filter.value));
    show(shown);
    home.ariaCurrent = route().name ? null : "page";
    total.textContent = computers.length;
    none.textContent = shown.length ? "" : computers.length ? "No name or label matches." : "None yet.";
  }

  const logo = el("img", { src: "/console/logo.svg", alt: "", width: 24, height: 24 });
  const search = el("div.side-filter", {}, filter, el("kbd", { "aria-hidden": "true" }, "/"));
  const node = el(
    "aside.sidebar",
    {},
    el("header", {}, logo, el("b", {}, "Hutch"), iconButton("New Computer", "plus", askForComputer)),
    el("nav", { "aria-label": "Computers", "data-list": true }, home, search, list, none),
    el(
      "footer",
      {},
      button("Sign out", "leave", () => signOut(), ".quiet"),
      iconButton("Keyboard shortcuts", "keyboard", showShortcuts),
      themeButton(signal),
    ),
  );
  return { node, update };
}
