// What the host's pages have in common: a table that follows the host, with a filter that the address holds.

import { ApiError } from "../../api.js";
import { button, filterBox, region, table } from "../../controls.js";
import { ask } from "../../dialogs.js";
import { el, write } from "../../dom.js";
import { count } from "../../format.js";
import { poll } from "../../lifetime.js";
import { address, remember } from "../../routes.js";
import { rows } from "../../rows.js";

const AT_ONCE = 200;
const MOST_LINKS = 3;

/**
 * `load(signal)` gives the items, and `textOf(item)` what the filter looks in. `keyOf(item)` must tell an item from a
 * later one of the same name. `row(item)` is as in `rows`, and its `update` is also called when `computers()` changes.
 * A list whose items have several rows gives `spread(item)`, which returns them as items with keys of their own.
 */
export function listPage({ query, signal }, { title, noun, columns, load, keyOf, textOf, row, empty, ...more }) {
  const { actions, above, spread = (item) => item } = more;
  const [body, summary] = [el("tbody", { "data-list": true }), el("p.facts")];
  const show = rows(body, keyOf, row);
  const content = region(`the ${noun}s`, table(columns, body), empty);
  let [items, computers, limit] = [null, new Map(), Number(query.get("show")) || AT_ONCE];

  function draw() {
    if (!items) return;
    const wanted = filter.value.trim().toLowerCase();
    const found = items.filter((item) => textOf(item).toLowerCase().includes(wanted));
    const shown = found.slice(0, limit);
    write(summary, `${count(items.length, noun)}${shown.length < items.length ? `, ${shown.length} shown` : ""}`);
    filter.hidden = !items.length;
    pager.hidden = found.length <= limit;
    show(shown.flatMap(spread));
  }

  async function step() {
    items = await load(signal);
    content.show(items.length > 0);
    draw();
  }

  /**
   * `action(values, id)` is not begun if `item` has gone, or another has taken its name, since it was pointed at. The
   * host knows a retry by its id, unless the operation `isRepeatable`: then each try is checked.
   */
  function askAbout(item, { isRepeatable, ...question }, action) {
    let checkedFor;
    ask({ verb: "Delete", danger: true, ...question }, async (values, id) => {
      if (checkedFor !== id && !(await load(signal)).some((it) => keyOf(it) === keyOf(item))) {
        throw new ApiError({ code: "conflict", message: `This ${noun} has changed or gone, so nothing was done.` });
      }
      checkedFor = isRepeatable ? null : id;
      await action(values, id);
      reload();
    });
  }

  function update(all) {
    computers = new Map(all.map((computer) => [computer.name, computer]));
    draw();
  }

  const filter = filterBox("Narrow the table", "Filter", draw, { hidden: true });
  const showMore = () => {
    remember({ show: (limit += AT_ONCE) });
    draw();
  };
  const pager = el("div.pager", { hidden: true }, button("Show more", null, showMore));
  const reload = poll(signal, 3000, step, content.fail);
  const header = el("header.page-head", {}, el("div", {}, el("h1", {}, title), summary), el("div.spread", {}, actions));
  const node = el("div.page.host-page", {}, header, el("section.panel", {}, above, filter, content.node, pager));
  return { node, body, update, reload, askAbout, computers: () => computers };
}

export const computerLink = (name, tab) => el("a.link", { href: address(name, tab) }, name);

/** Links to the first few of these Computers. */
export function computerLinks(names) {
  const links = names.slice(0, MOST_LINKS).flatMap((name, at) => [at > 0 && ", ", computerLink(name)]);
  const others = names.length > MOST_LINKS && ` and ${names.length - MOST_LINKS} more`;
  return names.length ? [...links, others] : el("span.dim", {}, "None");
}

/** A row's last cell. Its first button is where the arrow keys stop. */
export function actionCell(...buttons) {
  const offered = buttons.filter(Boolean);
  offered[0]?.setAttribute("data-stop", "");
  return el("td", {}, el("div.actions", {}, offered));
}
