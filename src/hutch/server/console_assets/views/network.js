// A Computer's network: its allow list, what was refused, and its recent connections.

import { may } from "../access.js";
import {
  badge,
  button,
  commandBox,
  filterBox,
  iconButton,
  lineForm,
  liveBadge,
  region,
  table,
  toast,
} from "../controls.js";
import { ask } from "../dialogs.js";
import { el, redraw, write } from "../dom.js";
import { duration, moment, size, visible } from "../format.js";
import { poll } from "../lifetime.js";
import { isPointedAt, rows } from "../rows.js";
import { words } from "./plan-form.js";

const destination = ({ host, port }) => visible(port ? `${host.includes(":") ? `[${host}]` : host}:${port}` : host);

/** The entry for an address, or for a name that leads to a private one, has a port. */
const isPublicName = ({ host, entry }) => entry === host;

const part = (title, ...content) => el("section.part", { "aria-label": title }, el("h2", {}, title), ...content);

function connectionOutcome({ allowed, endedAt, startedAt }) {
  if (!allowed) return badge("refused", "bad");
  return endedAt === null ? liveBadge("open", "busy") : el("span.dim", {}, duration(endedAt - startedAt));
}

function connectionRow(connection) {
  const [notes, outcome, traffic] = [el("small.below"), el("td"), el("td.dim")];
  const update = (now) => {
    const secrets = now.secrets.length && `Sent the secret ${now.secrets.join(", ")}`;
    const standIns = now.standIns.length && `Sent only the stand-in of ${now.standIns.join(", ")}`;
    const said = [!now.port && "A look-up", secrets, standIns, now.allowed && now.note];
    write(notes, visible(said.filter(Boolean).join(" · ")));
    redraw(outcome, [now.allowed, now.endedAt], () => connectionOutcome(now));
    write(traffic, now.allowed ? `${size(now.sentBytes)} out, ${size(now.receivedBytes)} in` : "");
  };
  const head = el("th.wraps", { scope: "row" }, el("code", {}, destination(connection)), notes);
  return { node: el("tr", {}, head, outcome, traffic, el("td.dim", {}, moment(connection.startedAt))), update };
}

/** The log has no ids, and two connections to one place can begin in the same millisecond. */
function withKeys(connections) {
  const seen = new Map();
  return connections.map((it) => {
    const key = `${it.startedAt} ${destination(it)}`;
    seen.set(key, (seen.get(key) ?? 0) + 1);
    return { ...it, key: `${key} ${seen.get(key)}` };
  });
}

export function networkTab({ computer, refresh, signal }) {
  const mayChange = may("unlimited");
  let log = [];

  /** Only what was pointed at is sent, so that what others have changed meanwhile stays. */
  async function change(changes) {
    showState(await computer.call("network.update", changes));
    reload();
    refresh();
  }

  function entryRow(entry) {
    const text = `${computer.name} can no longer reach it, unless another entry allows that. Its open connections are cut.`;
    const question = { title: `Remove ${visible(entry)}?`, text, verb: "Remove", danger: true };
    const remove = iconButton(`Remove ${entry}`, "close", () => ask(question, () => change({ remove: [entry] })));
    return { node: el("li", {}, el("code", {}, visible(entry)), mayChange && remove) };
  }

  /** A guest chooses what it asks for. So an address, which may be this machine or its neighbour, takes a second look. */
  async function allow(refusal) {
    const { entry } = refusal;
    const add = () => change({ add: [entry] }).then(() => toast(`${computer.name} may now reach ${entry}.`));
    if (isPublicName(refusal)) return add();
    const text = "This is no public name. It may lead to the host's own machine, or into its private network.";
    ask({ title: `Let ${computer.name} reach ${entry}?`, text, verb: "Allow", danger: true }, add);
  }

  function verdict(refusal) {
    if (refusal.lifted) return Object.assign(liveBadge("allowed now", "good"), { tabIndex: -1 });
    if (!mayChange || !refusal.entry) return null;
    const node = button(isPublicName(refusal) ? "Allow host" : "Allow…", "check", () => allow(refusal), ".small");
    return Object.assign(node, { ariaLabel: `Allow ${refusal.entry}`, title: `Add ${refusal.entry} to the list` });
  }

  function refusalRow(refusal) {
    const [reason, times, last, action] = [el("small.below"), el("td.dim"), el("td.dim"), el("div.actions")];
    const update = (now) => {
      const hadFocus = action.contains(document.activeElement);
      write(reason, isPublicName(now) ? "" : visible(now.reason));
      write(times, now.count.toLocaleString());
      write(last, moment(now.lastAt));
      redraw(action, now.lifted, () => verdict(now));
      action.firstChild?.setAttribute("data-stop", "");
      if (hadFocus) action.firstChild?.focus({ preventScroll: true });
    };
    const head = el("th.wraps", { scope: "row" }, el("code", {}, destination(refusal)), reason);
    return { node: el("tr", {}, head, times, last, el("td", {}, action)), update };
  }

  const [entries, refusals, connections] = [el("ul.chips"), el("tbody", { "data-list": true }), el("tbody")];
  const showEntries = rows(entries, (entry) => entry, entryRow);
  const showRefusals = rows(refusals, (it) => `${destination(it)} ${it.entry}`, refusalRow);
  const showConnections = rows(connections, (it) => it.key, connectionRow);
  const [closed, ruleNote] = [el("p.aside", {}, "The list is empty, so it has no network."), el("p.aside")];
  const refused = part("Refused", table(["Destination", "Times", "Last", ""], refusals));
  const [recent, quiet] = [table(["Destination", "Lasted", "Traffic", "Began"], connections), el("p.aside")];

  function showState({ allow: list, refused: latest, rules = {} }) {
    const headers = Object.entries(rules).map(([host, names]) => `${names.join(", ")} for ${host}`);
    showRefusals(latest);
    if (isPointedAt(refusals)) return; // The rest is above them, and would move them.
    showEntries(list);
    [closed.hidden, entries.hidden] = [list.length > 0, !list.length];
    [refused.hidden, ruleNote.hidden] = [!latest.length, !headers.length];
    write(ruleNote, visible(`The host sets these headers: ${headers.join("; ")}.`));
  }

  function showLog() {
    const found = log.filter((it) => destination(it).includes(filter.value.trim().toLowerCase()));
    showConnections(found);
    [recent.hidden, quiet.hidden, filter.hidden] = [!found.length, found.length > 0, !log.length];
    write(quiet, log.length ? "None matches." : "None since the host started.");
  }

  async function step() {
    const [state, logged] = await Promise.all(["get", "log"].map((it) => computer.call(`network.${it}`, {}, signal)));
    log = withKeys(logged.connections).reverse();
    showState(state);
    showLog();
    content.show(true);
  }

  const filter = filterBox("Narrow the connections", "Filter by destination", showLog);
  const typed = Object.assign(commandBox("example.com, *.example.com:443"), {
    name: "hosts",
    ariaLabel: "Hosts to allow",
  });
  const form = mayChange && lineForm([typed], "Allow", ({ hosts }) => change({ add: words(hosts) }));
  const parts = [
    part("Allow list", form, entries, closed, ruleNote),
    refused,
    part("Recent connections", filter, recent, quiet),
  ];
  const content = region("the network", el("div.parts", {}, parts));
  const reload = poll(signal, 2000, step, content.fail);
  return content.node;
}
