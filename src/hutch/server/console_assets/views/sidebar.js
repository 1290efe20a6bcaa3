// The list of Computers that is always there.

import { may, mayCreate } from "../access.js";
import { button, iconButton, input } from "../controls.js";
import { el, redraw, write } from "../dom.js";
import { icon } from "../icons.js";
import { showShortcuts } from "../keys.js";
import { PAGES } from "../places.js";
import { address, pageAddress, route } from "../routes.js";
import { rows } from "../rows.js";
import { signOut } from "../session.js";
import { themeButton } from "../theme.js";
import { askForComputer } from "./create.js";
import { grouped, groupedKey, matching, projectLink } from "./overview.js";

function row({ name, plan }, where) {
  const state = el("small");
  const link = el("a", { "data-stop": true }, el("i.dot"), el("span.cut", {}, plan.service?.name ?? name), state);
  const update = (computer) => {
    const [href, isShown] = [address(name, where().tab), where().name === name];
    redraw(state, [computer.state, href, isShown], () => {
      Object.assign(link, { href, ariaCurrent: isShown ? "page" : null });
      link.dataset.state = computer.state;
      return computer.state;
    });
  };
  return { node: el(plan.service ? "li.member" : "li", {}, link), update };
}

export function sidebar(signal) {
  let [known, where] = [[], route()];
  const list = el("ul");
  const none = el("p.side-note");
  const total = el("small");
  const make = (it) => (it.project ? { node: el("li", {}, projectLink(it.project)) } : row(it, () => where));
  const show = rows(list, groupedKey, make);
  const create = Object.assign(iconButton("New Computer", "plus", askForComputer), { hidden: true });
  const pages = Object.entries(PAGES).map(([page, { label, picture, access }]) => {
    const content = [icon(picture), el("span.cut", {}, label), page === "computers" && total];
    return { page, access, link: el("a", { href: pageAddress(page), title: label }, content) };
  });
  const filter = input("filter", "Filter the Computers", {
    type: "search",
    placeholder: "Filter",
    "data-stop": true,
    oninput: () => update(known),
    onkeydown: (event) => event.key === "Enter" && list.querySelector("a[data-state]")?.click(),
  });

  function update(computers) {
    const shown = matching((known = computers), filter.value);
    where = route();
    show(grouped(shown));
    for (const { page, access, link } of pages) {
      Object.assign(link, { hidden: !may(access), ariaCurrent: where.page === page ? "page" : null });
    }
    create.hidden = !mayCreate();
    write(total, `${computers.length}`);
    write(none, shown.length ? "" : computers.length ? "No name or label matches." : "None yet.");
  }

  const logo = el("img", { src: "/console/logo.svg", alt: "", width: 24, height: 24 });
  const search = el("div.side-filter", {}, filter, el("kbd", { "aria-hidden": "true" }, "/"));
  const node = el(
    "aside.sidebar",
    {},
    el("header", {}, logo, el("b", {}, "Hutch"), create),
    el(
      "nav",
      { "aria-label": "Computers", "data-list": true },
      pages.map(({ link }) => link),
      search,
      list,
      none,
    ),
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
