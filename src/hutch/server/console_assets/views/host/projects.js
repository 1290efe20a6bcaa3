// Compose projects, each with its services.

import { may } from "../../access.js";
import { Computer, listComputers, request } from "../../api.js";
import { button, liveBadge, notice, snippet, stateBadge } from "../../controls.js";
import { el, redraw, write } from "../../dom.js";
import { count, visible } from "../../format.js";
import { poll } from "../../lifetime.js";
import { address } from "../../routes.js";
import { isInSight, originOf } from "../overview.js";
import { tick } from "../plan-form.js";
import { actionCell, computerLink, listPage } from "./list.js";

/** A limited token may not list projects, but the plans of its Computers name theirs. */
async function load(signal) {
  if (may("unlimited")) return (await request("POST", "projects.list", {}, signal)).projects;
  const services = (await listComputers(signal))
    .filter(({ plan }) => plan.service)
    .map((computer) => ({ computer, ports: [] }));
  const byProject = Map.groupBy(services, ({ computer }) => computer.plan.service.project);
  return [...byProject].map(([name, own]) => ({ name, origin: "", volumes: [], services: own }));
}

const identity = ({ computer }) => `${computer.name} ${computer.createdAt}`;

/** As `hutch compose ps` has it. `run` is the latest of its command: null if there is none, undefined if unknown. */
function serviceBadge({ state, plan }, run) {
  if (run?.state === "exited" && !(state === "asleep" && run.restart)) {
    if (run.stopped || run.exitCode === null) return liveBadge("Stopped");
    return liveBadge(`Exit ${run.exitCode}`, run.exitCode ? "bad" : "plain");
  }
  if (run === null && plan.service.command) return liveBadge("Not started");
  if (state !== "awake" || !run) return stateBadge(state);
  return run.state === "running" ? liveBadge("Running", "good") : liveBadge("Uncertain", "warn");
}

const portText = ({ target, published }) =>
  published ? `127.0.0.1:${published} → ${target}` : `${target} is not published`;

export function projectsPage(context) {
  const { signal } = context;
  const readers = new Map();
  // A service's plan has its image by digest, which is shown if no name is to be had.
  const listedImages = request("POST", "images.list", {}, signal).catch(() => ({ images: [] }));

  function askToTakeDown(project) {
    const { name, services, volumes } = project;
    const names = services.map(({ computer }) => computer.name).join(", ");
    const text = names ? `This deletes ${names}, with their files and history.` : "It has no services left.";
    const fields = volumes.length ? [tick(`Delete its volumes too: ${volumes.join(", ")}`, "volumes")] : [];
    const question = { title: `Take ${name} down?`, text, fields, verb: "Take down", isRepeatable: true };
    page.askAbout(project, question, (values) =>
      request("POST", "projects.delete", { name, volumes: Boolean(values.volumes) }).then(context.refresh),
    );
  }

  function projectRow(project) {
    const { name, origin, services, volumes } = project;
    const facts = [
      count(services.length, "service"),
      volumes.length && count(volumes.length, "volume"),
      visible(origin),
    ];
    const head = el(
      "th.wraps",
      { scope: "rowgroup", colspan: 4 },
      name,
      el("small", {}, facts.filter(Boolean).join(" · ")),
    );
    const down = may("unlimited") && button("Take down", "trash", () => askToTakeDown(project), ".small");
    return { node: el("tr.group", {}, head, actionCell(down)) };
  }

  function serviceRow({ computer: { name, plan } }) {
    const [state, image, ports] = [el("td"), el("td.dim.wraps", {}, originOf(plan)), el("td.mono")];
    const link = Object.assign(computerLink(name), { textContent: plan.service.name });
    const logs = el("a.button.small", { href: address(name, "processes"), "aria-label": `Logs of ${name}` }, "Logs");
    const head = el("th.wraps", { scope: "row" }, link);
    const node = el("tr.member", {}, head, state, image, ports, actionCell(logs));
    let info, run;
    const draw = () => redraw(state, [info.state, run, run === null], () => serviceBadge(info, run));
    const update = (member) => {
      info = member.computer;
      draw();
      write(ports, member.ports.map(portText).join("\n"));
      ports.title = member.ports.flatMap((port) => port.error ?? []).join("\n");
    };
    readers.set(node, async () => {
      const listed = await new Computer(name)
        .call("processes.list", { requestScope: "compose" }, signal)
        .catch(() => null);
      run = listed ? (listed.processes.at(-1) ?? null) : undefined;
      draw();
    });
    listedImages.then(({ images }) =>
      write(image, images.find((it) => it.digest === plan.image)?.names[0] ?? originOf(plan)),
    );
    queueMicrotask(read);
    return { node, update, remove: () => readers.delete(node) };
  }

  const read = poll(signal, 2000, async () => {
    for (const [, reader] of [...readers].filter(([node]) => isInSight(node))) await reader();
  });
  const advice = "A project runs a compose file. Each of its services is a Computer.";
  const page = listPage(context, {
    title: "Projects",
    noun: "project",
    columns: ["Service", "State", "Image", "Published ports", ""],
    load,
    spread: (project) => [project, ...project.services],
    keyOf: (it) => (it.computer ? identity(it) : JSON.stringify([it.name, it.volumes, it.services.map(identity)])),
    textOf: ({ name, services }) => [name, ...services.map(({ computer }) => computer.plan.service.name)].join(" "),
    row: (it) => (it.computer ? serviceRow(it) : projectRow(it)),
    empty: notice("boxes", "No projects", advice, snippet("hutch compose up")),
  });
  return page;
}
