// The story of a Computer's work, whoever asked for it: what runs now, and then the rest by its end, newest first.

import { button, commandBox, input, lineForm, notice, region, snippet } from "../../controls.js";
import { el, fill } from "../../dom.js";
import { icon } from "../../icons.js";
import { lives, poll } from "../../lifetime.js";
import { amended, placeIn, remember } from "../../routes.js";
import { isPointedAt, rows } from "../../rows.js";
import { comparison } from "./comparison.js";
import { storyRow } from "./row.js";
import { FILTERS, Steps, isLive, story } from "./story.js";

const PAGE = 50;
/** How far back the row that the address names is looked for. */
const MOST_SOUGHT = 1000;
/** How many of the newest are unfolded when they are first seen. */
const UNFOLDED = 3;

/** The list, for one filter and search. Gives its node, and a function that reads it again at once. */
function storyList({ computer, info, pick, signal }, steps, filter, search, sought) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Timeline" });
  const read = story(computer, steps, filter, search, signal);
  let [wanted, shown, isDue] = [PAGE, [], true];

  function reload() {
    isDue = true;
    again();
  }

  function make(item) {
    const unfolded =
      item.key === sought || (shown.indexOf(item) < UNFOLDED && !["start", "process"].includes(item.kind));
    const onToggle = (isOpen) => remember({ open: isOpen ? item.key : null });
    const isHeld = () => isPointedAt(list);
    const row = storyRow(item, { computer, info, unfolded, isHeld, pick, onToggle, done: reload, signal });
    if (item.key === sought) requestAnimationFrame(() => row.node.scrollIntoView({ block: "nearest" }));
    return row;
  }

  /** How many to show. The oldest row does not leave while the reader may be looking at it. */
  function lengthFor(items) {
    const isScrolled = list.getBoundingClientRect().top < 0;
    const kept = [sought, isScrolled && shown.at(-1)?.key].map((key) => items.findIndex((it) => it.key === key) + 1);
    return Math.max(wanted + items.filter(isLive).length, ...kept);
  }

  async function step() {
    const isSeeking = (items) => sought && items.length < MOST_SOUGHT && !items.some((it) => it.key === sought);
    const wasDue = isDue;
    isDue = false;
    const { items, isAll } = await read((items) => items.length > wanted && !isSeeking(items), wasDue);
    shown = items.slice(0, lengthFor(items));
    older.hidden = isAll && shown.length === items.length;
    content.show(items.some((it) => it.kind !== "start") || (isNarrowed && items.length > 0));
    show(shown);
    if (sought) [wanted, sought] = [shown.length, null];
  }

  function showOlder() {
    wanted = shown.length + 2 * PAGE;
    again();
  }

  const show = rows(list, (item) => item.key, make);
  const older = button("Older", null, showOlder);
  const isNarrowed = filter !== FILTERS.all || search;
  const advice = "What an agent, the SDK or the command line runs here appears as it happens.";
  const empty = isNarrowed
    ? notice("timeline", "Nothing matches", "Try another filter, or other words.")
    : notice("timeline", "No commands yet", advice, snippet(`hutch run -c ${computer.name} 'echo hello'`));
  const content = region("the timeline", el("div", {}, list, el("div.pager", {}, older)), empty);
  const again = poll(signal, 1000, step, content.fail);
  return { node: content.node, reload };
}

/** The query has the filter in `show`, the search in `q` and an unfolded row in `open`, or else a comparison. */
export function timelineTab(context) {
  const { computer, info, refresh, query, signal } = context;
  if (query.has("step")) return comparison(context);
  const steps = info().plan.steps ? new Steps(computer, signal) : null;
  const [place, picked, nextList] = [el("div"), el("span.picked", { role: "status" }), lives(signal)];
  let [current, first, typing] = [null, null, null];

  function pick(number) {
    if (first !== null && first !== number) {
      location.hash = amended({ since: Math.min(first, number), step: Math.max(first, number) });
    }
    first = first === null ? number : null;
    fill(picked, first !== null && `Step ${first} is picked. Press Compare on another.`);
  }

  function narrow(sought = null) {
    if (signal.aborted) return;
    remember({ show: chooser.value === "all" ? null : chooser.value, q: finder.value, open: sought });
    const filter = placeIn(FILTERS, chooser.value);
    current = storyList({ ...context, pick, signal: nextList() }, steps, filter, finder.value.trim(), sought);
    fill(place, current.node);
  }

  async function run({ command }, requestId) {
    // The first event says that it was admitted. Leaving cancels nothing, and the timeline shows the rest.
    for await (const _ of computer.events("commands.stream", { command, shell: "auto", wholeBudget: true, requestId }))
      break;
    refresh();
    if (chooser.value === "all" && !finder.value) return current.reload();
    [chooser.value, finder.value] = ["all", ""];
    narrow();
  }

  const option = ([value, { label }]) => el("option", { value, selected: value === query.get("show") }, label);
  const chooser = el("select", { "aria-label": "Show", onchange: () => narrow() }, Object.entries(FILTERS).map(option));
  const finder = input("q", "Search the timeline", {
    type: "search",
    placeholder: steps ? "Search commands and changed files" : "Search",
    maxlength: 512,
    value: query.get("q"),
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(narrow, 200);
    },
  });
  const onclick = () => (everything.href = amended({ step: -1 }));
  const everything = el(
    "a.button.small.last",
    { href: amended({ step: -1 }), onclick },
    icon("compare"),
    "All changes",
  );
  narrow(query.get("open"));
  const toolbar = el("div.toolbar", {}, chooser, finder, picked, steps && everything);
  return [lineForm([commandBox("Run a command in /workspace")], "Run", run), toolbar, place];
}
