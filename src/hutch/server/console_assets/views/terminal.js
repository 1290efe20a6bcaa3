// A Computer's terminals, whoever opened them. One is on the screen at a time.

import { button, iconButton, notice, region } from "../controls.js";
import { ask } from "../dialogs.js";
import { el, fill } from "../dom.js";
import { visible } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { remember } from "../routes.js";
import { rows } from "../rows.js";

/** The terminals that this tab has opened, newest first. Any other may be an agent's, and is shown on request. */
const OWN = "hutch.terminals";
const own = () => JSON.parse(sessionStorage.getItem(OWN)) ?? [];

/** Keys that came after the page was loaded and before its terminal had the focus. */
let early = "";

export function typeAhead(event) {
  early += event.key.length === 1 ? event.key : ({ Enter: "\r", Backspace: "\x7f" }[event.key] ?? "");
}

export function terminalTab({ computer, refresh, query, signal }) {
  const nextScreen = lives(signal);
  const strip = el("div.strip", { role: "group", "aria-label": "Terminals" });
  const stage = el("div.stage");
  const closed = new Set();
  let [known, shownId, justOpened] = [[], null, null];

  async function attach(id, isAskedFor) {
    const life = nextScreen();
    remember({ id: (shownId = id) });
    closer.hidden = false;
    show(known);
    const { screen } = await import("./screen.js"); // xterm.js is most of the console's bytes.
    if (life.aborted) return;
    const leave = () => strip.querySelector("[aria-pressed=true]")?.focus();
    const isOwn = own().includes(id);
    const focus = isAskedFor || (isOwn && document.activeElement.matches("body, main"));
    const size = isOwn ? null : known.find((it) => it.id === id);
    const typed = focus && !isAskedFor ? early : "";
    screen(stage, { computer, id, focus, size, typed, leave, onExit: reload, signal: life });
    early = "";
  }

  async function open(key) {
    justOpened = (await computer.act("terminals.open", { columns: 100, rows: 24 }, key)).id;
    sessionStorage.setItem(OWN, JSON.stringify([justOpened, ...own().slice(0, 200)]));
    reload();
    refresh();
  }

  async function close() {
    const id = shownId;
    const hangUp = async () => {
      await computer.call("terminals.close", { id });
      closed.add(id);
      reload();
    };
    if (known.find((it) => it.id === id).state === "exited") return hangUp();
    const text = "Everything that was started on it ends.";
    ask({ title: "Close this terminal?", text, verb: "Close", danger: true }, hangUp);
  }

  function tab({ id, command }) {
    const label = el("span.cut", {}, command ? visible(command) : `Shell ${id.slice(-4)}`);
    const node = el("button", { onclick: () => attach(id, true) }, icon("terminal"), label);
    const update = ({ state }) => {
      node.ariaPressed = id === shownId;
      node.dataset.state = state;
    };
    return { node, update };
  }

  const show = rows(strip, (it) => it.id, tab);
  const hint = el("small", {}, el("kbd", {}, "Ctrl"), " ", el("kbd", {}, ","), " to leave");
  const closer = iconButton("Close this terminal", "close", close);
  const controls = [iconButton("New terminal", "plus", open), closer];
  const card = el("div.card.terminal-card", {}, el("div.bar", {}, strip, hint, controls), stage);
  const advice = "A terminal keeps running when you leave this page, until you close it or the Computer sleeps.";
  const empty = notice("terminal", "No terminal is open", advice, button("Open a terminal", "plus", open, ".primary"));
  const warning = "An agent may be at work in them. Pick one above to watch it.";
  const others = notice("terminal", "These were opened elsewhere", warning, button("Open a terminal", "plus", open));
  const content = region("the terminals", card, empty);

  async function step() {
    const { terminals } = await computer.call("terminals.list", {}, signal);
    known = terminals.filter(
      ({ id, state }) => !closed.has(id) && (state === "running" || [shownId, justOpened].includes(id)),
    );
    const find = (id) => known.find((it) => it.id === id);
    const wanted = find(justOpened) ?? find(shownId) ?? find(query.get("id")) ?? own().map(find).find(Boolean);
    content.show(known.length > 0);
    closer.hidden = !wanted;
    show(known);
    if (!wanted) {
      [shownId, early] = [null, ""];
      nextScreen();
      if (!others.isConnected) fill(stage, others);
    } else if (wanted.id !== shownId) {
      const focus = wanted.id === justOpened;
      if (focus) justOpened = null;
      await attach(wanted.id, focus);
    }
  }

  const reload = poll(signal, 2000, step, content.fail);
  signal.addEventListener("abort", () => (early = ""));
  content.node.classList.add("grows");
  return content.node;
}
