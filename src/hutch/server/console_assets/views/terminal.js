// A Computer's terminals, whoever opened them. One is on the screen at a time.

import { button, iconButton, notice, region } from "../controls.js";
import { ask } from "../dialogs.js";
import { el, fill, rows } from "../dom.js";
import { visible } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";

/** By Computer, so that coming back to the tab comes back to the same terminal. */
const lastShown = new Map();

export function terminalTab({ computer, refresh, signal }) {
  const nextScreen = lives(signal);
  const strip = el("div.strip", { role: "group", "aria-label": "Terminals" });
  const stage = el("div.stage");
  const closed = new Set();
  let [known, shownId, justOpened] = [[], null, null];

  async function attach(id, focus) {
    const life = nextScreen();
    lastShown.set(computer.name, (shownId = id));
    show(known);
    const { screen } = await import("./screen.js"); // xterm.js is most of the console's bytes.
    const leave = () => strip.querySelector("[aria-pressed=true]")?.focus();
    if (!life.aborted) screen(stage, { computer, id, focus, leave, onExit: reload, signal: life });
  }

  async function open() {
    justOpened = (await computer.call("terminals.open", { columns: 100, rows: 24 })).id;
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
  const controls = [iconButton("New terminal", "plus", open), iconButton("Close this terminal", "close", close)];
  const card = el("div.card.terminal-card", {}, el("div.bar", {}, strip, hint, controls), stage);
  const advice = "A terminal keeps running when you leave this page, until you close it or the Computer sleeps.";
  const empty = notice("terminal", "No terminal is open", advice, button("Open a terminal", "plus", open, ".primary"));
  const content = region("the terminals", card, empty);

  async function step() {
    const { terminals } = await computer.call("terminals.list", {}, signal);
    known = terminals.filter(
      ({ id, state }) => !closed.has(id) && (state === "running" || [shownId, justOpened].includes(id)),
    );
    const find = (id) => known.find((it) => it.id === id);
    const wanted = find(justOpened) ?? find(lastShown.get(computer.name)) ?? known.at(-1);
    content.show(Boolean(wanted));
    show(known);
    if (!wanted) {
      shownId = null;
      nextScreen();
      fill(stage);
    } else if (wanted.id !== shownId) {
      const focus = wanted.id === justOpened;
      if (focus) justOpened = null;
      await attach(wanted.id, focus);
    }
  }

  const reload = poll(signal, 2000, step, content.fail);
  content.node.classList.add("grows");
  return content.node;
}
