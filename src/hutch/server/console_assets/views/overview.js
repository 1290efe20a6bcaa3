// All Computers, with their state and usage.

import { mayCreate } from "../access.js";
import { Computer } from "../api.js";
import { button, filterBox, notice, region, snippet, stateBadge, table } from "../controls.js";
import { el, redraw, write } from "../dom.js";
import { ago, count, size } from "../format.js";
import { icon } from "../icons.js";
import { poll } from "../lifetime.js";
import { address, pageAddress } from "../routes.js";
import { rows } from "../rows.js";
import { askForComputer } from "./create.js";
import { labelBadges, labelTexts } from "./labels.js";
import { meter, percent } from "./usage.js";

export const originOf = (plan) => (plan.snapshot ? "a snapshot" : plan.image.replace(/^(sha256:.{12}).+/, "$1"));

/** Those whose name or label holds `text`. The one with just that name comes first. */
export function matching(computers, text) {
  const wanted = text.trim().toLowerCase();
  const holds = ({ name, labels }) => [name, ...labelTexts(labels)].some((it) => it.toLowerCase().includes(wanted));
  return computers.filter(holds).sort((one, other) => (other.name === wanted) - (one.name === wanted));
}

/** The same, with each project's services together, after an item `{project}`. */
export function grouped(computers) {
  const groups = Map.groupBy(computers, (computer) => computer.plan.service?.project ?? computer);
  return [...groups].flatMap(([key, members]) => (typeof key === "string" ? [{ project: key }, ...members] : members));
}

export const groupedKey = ({ project, name, createdAt }) => project ?? `${name} ${createdAt}`;

export function projectLink(project) {
  const attributes = {
    href: pageAddress("projects", { q: project }),
    "aria-label": `Project ${project}`,
    "data-stop": true,
  };
  return el("a", attributes, icon("boxes"), el("span.cut", {}, project));
}

function projectRow({ project }) {
  const link = Object.assign(projectLink(project), { className: "link" });
  return { node: el("tr.group", {}, el("th", { scope: "rowgroup", colspan: 7 }, link)) };
}

export function isInSight(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

export function overview({ signal }) {
  const body = el("tbody", { "data-list": true });
  const summary = el("p.facts");
  const gauges = new Map();
  let known = [];

  function row({ name, plan, createdAt }) {
    const read = meter(new Computer(name));
    const [cpu, memory, processes] = ["td", "td", "td"].map((kind) => el(kind, {}, "–"));
    const [state, labels, created] = [el("td"), el("span.cut"), el("td.dim")];
    const link = el("a.row-link", { href: address(name), "data-stop": true }, name);
    const title = el("td.yields", {}, el("div.spread", {}, link, labels));
    const node = el(
      plan.service ? "tr.member" : "tr",
      {},
      title,
      state,
      cpu,
      memory,
      processes,
      el("td.dim.cut", {}, originOf(plan)),
      created,
    );
    let awake = false;
    const gauge = async () => {
      const usage = awake ? await read(signal).catch(() => ({})) : {};
      write(cpu, usage.cpus == null ? "–" : percent(usage.cpus));
      write(memory, usage.memoryBytes == null ? "–" : size(usage.memoryBytes));
      write(processes, `${usage.processes ?? "–"}`);
    };
    const update = (computer) => {
      if (awake !== (awake = computer.state === "awake")) measure();
      redraw(state, computer.state, () => stateBadge(computer.state));
      redraw(labels, computer.labels, () => labelBadges(computer.labels).slice(0, 2));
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
  const show = rows(body, groupedKey, (it) => (it.project ? projectRow(it) : row(it)));
  const empty = notice(
    "computer",
    "No Computers yet",
    "A Computer is a Linux machine whose files last. Create one here, or from a shell:",
    snippet("hutch run -c dev 'echo hello'"),
  );
  const columns = ["Name", "State", "CPU", "Memory", "Processes", "Made from", "Created"];
  const list = region("the Computers", table(columns, body), empty);
  const create = button("New Computer", "plus", askForComputer, ".primary");
  const onkeydown = (event) => event.key === "Enter" && body.querySelector("a.row-link")?.click();
  const filter = filterBox("Narrow the table", "Filter by name or label", () => update(known), { onkeydown });

  function update(computers) {
    const shown = matching((known = computers), filter.value);
    const awake = computers.filter((computer) => computer.state === "awake").length;
    const narrowed = shown.length < computers.length ? `, ${shown.length} shown` : "";
    write(summary, `${count(computers.length, "Computer")}, ${awake} awake${narrowed}`);
    create.hidden = !mayCreate();
    filter.hidden = !computers.length;
    show(grouped(shown));
    list.show(computers.length > 0);
  }

  const header = el("header.page-head", {}, el("div", {}, el("h1", {}, "All Computers"), summary), create);
  return { node: el("div.page.overview", {}, header, el("section.panel", {}, filter, list.node)), update };
}
