// One Computer: its state, its usage and its tabs.

import { may, mayDelete } from "../access.js";
import { Computer } from "../api.js";
import { button, failure, iconButton, loading, notice, stateBadge, toast } from "../controls.js";
import { ask, closeDialogs } from "../dialogs.js";
import { el, fill, redraw } from "../dom.js";
import { ago } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { TABS } from "../places.js";
import { address, go, placeIn, route } from "../routes.js";
import { askForLabels, labelBadges } from "./labels.js";
import { originOf } from "./overview.js";
import { usageStrip } from "./usage.js";

const POWER = { awake: "Sleep", paused: "Resume", asleep: "Wake" };

function reach(allow) {
  if (!allow.length) return "no network";
  return `reaches ${allow.slice(0, 3).join(", ")}${allow.length > 3 ? ` and ${allow.length - 3} more` : ""}`;
}

function factsOf({ plan, labels, createdAt }, allow) {
  const facts = [plan.backends.join(", "), `from ${originOf(plan)}`, reach(allow), `created ${ago(createdAt)}`];
  return [...facts.map((fact) => el("span.fact", {}, fact)), ...labelBadges(labels)];
}

export function computerView(name, refreshList, signal) {
  const computer = new Computer(name);
  const nextPanel = lives(signal);
  const node = el("div.page", {}, loading());
  const [state, facts, panel] = [el("span"), el("p.facts"), el("section.panel")];
  const usage = usageStrip(computer, signal);
  let info, shownTab, onQuery;

  function refresh() {
    for (const again of [refreshInfo, usage.refresh, refreshList]) again();
  }

  function askToSleep() {
    const text = "Its commands, processes and terminals end. Its files stay.";
    ask({ title: `Put ${name} to sleep?`, text, verb: "Sleep" }, async () => {
      await computer.same();
      await computer.call("sleep");
      refresh();
    });
  }

  function askToDelete() {
    const text = "Its files and its history go for good. Its snapshots stay.";
    ask({ title: `Delete ${name}?`, text, verb: "Delete", danger: true }, async () => {
      await computer.delete();
      toast(`Deleted ${name}.`);
      go();
    });
  }

  const remove = iconButton(`Delete ${name}`, "trash", askToDelete);
  const relabel = iconButton("Change the labels", "tag", () => askForLabels(computer, info.labels, refresh));
  const power = button("", null, () => (info.state === "awake" ? askToSleep() : computer.call("wake").then(refresh)));
  const tabs = Object.entries(TABS).map(([tab, { label, picture }]) =>
    el("a", { href: address(name, tab) }, icon(picture), label),
  );
  const header = el(
    "header.page-head",
    {},
    el("div", {}, el("div.spread", {}, el("h1", {}, name), state), facts),
    el("div.spread", {}, power, may("unlimited") && relabel, remove),
  );

  function showPanel() {
    const { tab, query } = route();
    [shownTab, onQuery] = [placeIn(TABS, tab), null];
    for (const link of tabs) link.ariaCurrent = link.textContent === shownTab.label ? "page" : null;
    panel.ariaLabel = shownTab.label;
    const context = { computer, info: () => info, refresh, query, onQuery: (heed) => (onQuery = heed) };
    fill(panel, shownTab.make({ ...context, signal: nextPanel() }));
  }

  async function step() {
    const before = info;
    const [now, { allow }] = await Promise.all([computer.get(signal), computer.call("network.get", {}, signal)]);
    info = now;
    redraw(state, info.state, () => stateBadge(info.state));
    redraw(power, info.state, () => [icon(info.state === "awake" ? "moon" : "play"), POWER[info.state]]);
    redraw(facts, [info.createdAt, ago(info.createdAt), info.labels, allow], () => factsOf(info, allow));
    if (before?.createdAt === info.createdAt) return;
    if (before) closeDialogs(); // They were about another Computer of this name.
    computer.createdAt = info.createdAt;
    remove.hidden = !mayDelete(info.plan);
    fill(node, header, usage.node, el("nav.tabs", { "aria-label": "Tabs" }, tabs), panel);
    showPanel();
  }

  function onError(error) {
    const gone = error.code === "computer_not_found";
    if ((info && !gone) || node.dataset.error === error.code) return;
    if (info) closeDialogs();
    info = undefined;
    nextPanel();
    const advice = "It may have been deleted, or this token may not reach it.";
    const back = el("a.button", { href: "#/" }, "All Computers");
    const shown = gone ? notice("question", `There is no Computer named ${name}`, advice, back) : null;
    fill(node, el("section.panel", {}, shown ?? failure(`Could not load ${name}`, error)));
    node.dataset.error = error.code;
  }

  const refreshInfo = poll(signal, 2000, () => step().then(() => void delete node.dataset.error), onError);

  function navigate({ tab, query }) {
    if (info && onQuery && placeIn(TABS, tab) === shownTab) onQuery(query);
    else if (info) showPanel();
  }

  return { node, navigate };
}
