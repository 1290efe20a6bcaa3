// One Computer: its state, its usage and its tabs.

import { Computer } from "../api.js";
import { button, failure, iconButton, loading, notice, stateBadge, toast } from "../controls.js";
import { ask } from "../dialogs.js";
import { el, fill, redraw } from "../dom.js";
import { ago } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { TABS, address, go } from "../routes.js";
import { filesTab } from "./files.js";
import { labelsOf, originOf } from "./overview.js";
import { previewsTab } from "./previews.js";
import { processesTab } from "./processes.js";
import { snapshotsTab } from "./snapshots.js";
import { terminalTab } from "./terminal.js";
import { timelineTab } from "./timeline.js";
import { usageStrip } from "./usage.js";

/** Each makes its panel from `{computer, info, refresh, query, signal}`. */
const PANELS = {
  timeline: ["Timeline", "timeline", timelineTab],
  terminal: ["Terminal", "terminal", terminalTab],
  files: ["Files", "folder", filesTab],
  processes: ["Processes", "pulse", processesTab],
  previews: ["Previews", "globe", previewsTab],
  snapshots: ["Snapshots", "camera", snapshotsTab],
};

function reach(allow) {
  if (!allow.length) return "no network";
  return `reaches ${allow.slice(0, 3).join(", ")}${allow.length > 3 ? ` and ${allow.length - 3} more` : ""}`;
}

function factsOf({ plan, createdAt }, allow) {
  const facts = [plan.backends.join(", "), `from ${originOf(plan)}`, reach(allow), `created ${ago(createdAt)}`];
  return [...facts.map((fact) => el("span.fact", {}, fact)), ...labelsOf(plan)];
}

export function computerView(name, refreshList, signal) {
  const computer = new Computer(name);
  const nextPanel = lives(signal);
  const node = el("div.page", {}, loading());
  const [state, facts, panel] = [el("span"), el("p.facts"), el("section.panel")];
  const usage = usageStrip(computer, signal);
  let info, where;

  function refresh() {
    for (const again of [refreshInfo, usage.refresh, refreshList]) again();
  }

  function askToSleep() {
    const text = "Its commands, processes and terminals end. Its files stay.";
    ask({ title: `Put ${name} to sleep?`, text, verb: "Sleep" }, () => computer.call("sleep").then(refresh));
  }

  function askToDelete() {
    const text = "Its files and its history go for good. Its snapshots stay.";
    ask({ title: `Delete ${name}?`, text, verb: "Delete", danger: true }, async () => {
      await computer.delete();
      toast(`Deleted ${name}.`);
      go();
    });
  }

  const power = button("", null, () => (info.state === "awake" ? askToSleep() : computer.call("wake").then(refresh)));
  const tabs = TABS.map((tab) => el("a", { href: address(name, tab) }, icon(PANELS[tab][1]), PANELS[tab][0]));
  const header = el(
    "header.page-head",
    {},
    el("div", {}, el("div.spread", {}, el("h1", {}, name), state), facts),
    el("div.spread", {}, power, iconButton(`Delete ${name}`, "trash", askToDelete)),
  );

  function showPanel() {
    const [label, , make] = PANELS[where.tab];
    const hadFocus = panel.contains(document.activeElement);
    tabs.forEach((link, at) => (link.ariaCurrent = TABS[at] === where.tab ? "page" : null));
    panel.ariaLabel = label;
    fill(panel, make({ computer, info: () => info, refresh, query: where.query, signal: nextPanel(), hadFocus }));
  }

  async function step() {
    const before = info;
    const [now, { allow }] = await Promise.all([computer.get(signal), computer.call("network.get", {}, signal)]);
    info = now;
    redraw(state, info.state, () => stateBadge(info.state));
    redraw(power, info.state, () => (info.state === "awake" ? [icon("moon"), "Sleep"] : [icon("play"), info.state === "paused" ? "Resume" : "Wake"]));
    redraw(facts, [info.createdAt, ago(info.createdAt), allow], () => factsOf(info, allow));
    if (before?.createdAt === info.createdAt) return;
    fill(node, header, usage.node, el("nav.tabs", { "aria-label": "Tabs" }, tabs), panel);
    showPanel();
  }

  function onError(error) {
    const gone = error.code === "computer_not_found";
    if ((info && !gone) || node.dataset.error === error.code) return;
    info = undefined;
    nextPanel();
    const advice = "It may have been deleted, or this token may not reach it.";
    const back = el("a.button", { href: "#/" }, "All Computers");
    const shown = gone ? notice("question", `There is no Computer named ${name}`, advice, back) : null;
    fill(node, el("section.panel", {}, shown ?? failure(`Could not load ${name}`, error)));
    node.dataset.error = error.code;
  }

  const refreshInfo = poll(signal, 2000, () => step().then(() => void delete node.dataset.error), onError);

  function navigate(to) {
    where = to;
    if (info) showPanel();
  }

  return { node, navigate };
}
