// All Computers, with their state and usage.

import { Computer } from "../api.js";
import { badge, button, notice, region, snippet, stateBadge, table } from "../controls.js";
import { el, redraw, rows, write } from "../dom.js";
import { ago, count, size, visible } from "../format.js";
import { poll } from "../lifetime.js";
import { address } from "../routes.js";
import { askForComputer } from "./create.js";
import { meter, percent } from "./usage.js";

export const originOf = (plan) => (plan.snapshot ? "a snapshot" : plan.image);

export const labelsOf = (plan) => Object.entries(plan.labels).map((pair) => badge(visible(pair.join("=")), "label"));

function isInSight(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

export function overview(signal) {
  const body = el("tbody", { "data-list": true });
  const summary = el("p.facts");
  const gauges = new Map();

  function row({ name, plan, createdAt }) {
    const read = meter(new Computer(name));
    const [state, cpu, memory, processes, created] = [
      el("td"),
      ...[1, 2, 3].map(() => el("td", {}, "–")),
      el("td.dim"),
    ];
    const link = el("a.row-link.cut", { href: address(name), "data-stop": true }, name);
    const title = el("td.yields", {}, el("div.spread", {}, link, labelsOf(plan).slice(0, 2)));
    const node = el("tr", {}, title, state, cpu, memory, processes, el("td.dim", {}, originOf(plan)), created);
    let awake = false;
    const gauge = async () => {
      const usage = awake ? await read(signal).catch(() => ({})) : {};
      write(cpu, usage.cpus == null ? "–" : percent(usage.cpus));
      write(memory, usage.memoryBytes == null ? "–" : size(usage.memoryBytes));
      write(processes, `${usage.processes ?? "–"}`);
    };
    const update = (computer) => {
      if (awake !== (awake = computer.state === "awake")) measure();
      redraw(state, awake, () => stateBadge(computer.state));
      write(created, ago(createdAt));
    };
    gauges.set(node, gauge);
    return { node, update, remove: () => gauges.delete(node) };
  }

  const measure = poll(signal, 2000, async () => {
    // With a thousand Computers, only those in sight are worth a request. All are placed before any is written to,
    // since each write would have the browser lay out the whole table again.
    for (const [, gauge] of [...gauges].filter(([node]) => isInSight(node))) await gauge();
  });
  const show = rows(body, (computer) => `${computer.name} ${computer.createdAt}`, row);
  const empty = notice(
    "computer",
    "No Computers yet",
    "A Computer is a Linux machine whose files last. Create one here, or from a shell:",
    snippet("hutch run -c dev 'echo hello'"),
  );
  const columns = ["Name", "State", "CPU", "Memory", "Processes", "Made from", "Created"];
  const list = region("the Computers", table(columns, body), empty);
  const heading = el("div", {}, el("h1", {}, "All Computers"), summary);
  const header = el("header.page-head", {}, heading, button("New Computer", "plus", askForComputer, ".primary"));

  function update(computers) {
    const awake = computers.filter((computer) => computer.state === "awake").length;
    write(summary, `${count(computers.length, "Computer")}, ${awake} awake`);
    show(computers);
    list.show(computers.length > 0);
  }

  return { node: el("div.page", {}, header, el("section.panel", {}, list.node)), update };
}
