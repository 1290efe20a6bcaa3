// xterm.js, attached to one terminal. The socket's messages are those of `hutch.contract.terminals`.

import { toast } from "../controls.js";
import { el, fill } from "../dom.js";
import { ignoreHugeCounts } from "../escapes.js";
import { pause } from "../lifetime.js";
import { theme } from "../theme.js";
import { FitAddon } from "../vendor/addon-fit.js";
import { Terminal } from "../vendor/xterm.js";

const COLOURS = ["Black", "Red", "Green", "Yellow", "Blue", "Magenta", "Cyan", "White"];
const MESSAGE_BYTES = 65_536;
/** A browser cannot slow a socket down. Of a flood, only this much waits to be drawn, so that Ctrl+C shows at once. */
const BACKLOG_BYTES = 2 * 2 ** 20;
const ALTERNATE_SCREEN = 1049;

const variable = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function palette() {
  const colours = COLOURS.flatMap((name, at) => [
    [name.toLowerCase(), variable(`colour-${at}`)],
    [`bright${name}`, variable(at ? `colour-${at}` : "dim")],
  ]);
  const [background, foreground, cursor, selectionBackground] = ["well", "text", "accent", "selection"].map(variable);
  return {
    ...Object.fromEntries(colours),
    background,
    foreground,
    cursor,
    cursorAccent: background,
    selectionBackground,
  };
}

function makeTerminal(leave) {
  const terminal = new Terminal({
    fontFamily: variable("mono"),
    fontSize: 13,
    lineHeight: 1.25,
    scrollback: 10_000,
    minimumContrastRatio: 4.5,
    theme: palette(),
    linkHandler: { activate() {} }, // A guest's link may say one thing and lead to another.
  });
  terminal.attachCustomKeyEventHandler((event) => {
    if (!event.ctrlKey) return true;
    if (event.key === "," && event.type === "keydown") leave();
    const copies = event.key.toLowerCase() === "c" && terminal.hasSelection();
    if (copies && event.type === "keydown") setTimeout(() => terminal.clearSelection()); // The next one interrupts.
    return event.key !== "," && !copies;
  });
  ignoreHugeCounts(terminal);
  return terminal;
}

/** A function that writes to `terminal` as fast as that can draw, and passes over the oldest of what it cannot. */
function pacedWriter(terminal, onSkip) {
  const queue = [];
  let [backlog, isWriting] = [0, false];
  const take = () => {
    backlog -= queue[0].length;
    return queue.shift();
  };
  const next = () => (isWriting = queue.length > 0) && terminal.write(take(), next);
  return (bytes) => {
    queue.push(bytes);
    for (backlog += bytes.length; backlog > BACKLOG_BYTES; take()) onSkip();
    if (!isWriting) next();
  };
}

/** With a `size`, the terminal is another's. It keeps that size until the user types in it. */
export function screen(parent, { computer, id, focus, size, typed, leave, onExit, signal }) {
  const [glass, status] = [el("div.glass"), el("p.screen-status", { role: "status" })];
  const [terminal, fit] = [makeTerminal(leave), new FitAddon()];
  const refit = () => (size ? terminal.resize(size.columns, size.rows) : fit.fit());
  const sizes = new ResizeObserver(refit);
  let [socket, offset, hasSkipped, exited, early] = [null, 0, false, false, []];
  const draw = pacedWriter(terminal, () => (hasSkipped = true));

  function send(message) {
    if (socket?.readyState === WebSocket.OPEN) socket.send(message);
    else if (early)
      early.push(message); // Only before the first attachment. Later, keys would arrive blind.
    else if (!exited && typeof message !== "string") status.textContent = "Reconnecting… What you typed was not sent.";
  }

  function type(bytes) {
    for (let at = 0; at < bytes.length; at += MESSAGE_BYTES) send(bytes.subarray(at, at + MESSAGE_BYTES));
  }

  const resize = () => size || send(JSON.stringify({ type: "resize", columns: terminal.cols, rows: terminal.rows }));

  function takeOver() {
    if (!size) return;
    size = null;
    refit();
    resize();
  }

  /** A full-screen program whose start was skipped has drawn on the main screen, which its end must then clear. */
  function onModeReset(modes) {
    if (hasSkipped && modes.includes(ALTERNATE_SCREEN) && terminal.buffer.active.type === "normal") terminal.clear();
    return false;
  }

  function hear(message) {
    if (message.type === "offset") [hasSkipped, offset] = [hasSkipped || message.offset > offset, message.offset];
    else if (message.type === "error") toast(message.message, "alert");
    else if (message.type === "exit") {
      exited = true;
      status.textContent = message.exitCode === null ? "The terminal has ended." : `Exited with ${message.exitCode}.`;
      onExit();
    }
  }

  /** Settles when this attachment has ended. */
  function attachOnce() {
    socket = computer.socket("terminals.attach", { id, offset });
    socket.onopen = () => {
      status.textContent = "";
      resize();
      for (const message of early ?? []) socket.send(message);
      early = null;
    };
    socket.onmessage = ({ data }) => {
      if (typeof data === "string") return hear(JSON.parse(data));
      offset += data.byteLength;
      draw(new Uint8Array(data));
    };
    return new Promise((resolve) => (socket.onclose = resolve));
  }

  async function stayAttached() {
    while (!signal.aborted) {
      await attachOnce();
      if (exited || signal.aborted) return;
      status.textContent ||= "Reconnecting…";
      await pause(500, signal);
    }
  }

  fill(parent, glass, status);
  terminal.loadAddon(fit);
  terminal.open(glass);
  terminal.parser.registerCsiHandler({ prefix: "?", final: "l" }, onModeReset);
  refit();
  type(new TextEncoder().encode(typed));
  stayAttached().catch((error) => {
    if (error.name !== "SyntaxError") throw error; // A subprotocol may hold no `/` or `=`, and HUTCH_TOKEN may.
    status.textContent = "A browser cannot attach with this token's characters. Sign in with `hutch ui`.";
  });
  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (letter) => letter.charCodeAt(0))));
  terminal.onKey(takeOver);
  terminal.onResize(resize);
  sizes.observe(glass);
  theme.addEventListener("change", () => (terminal.options.theme = palette()), { signal });
  signal.addEventListener("abort", () => {
    sizes.disconnect();
    socket?.close();
    terminal.dispose();
  });
  if (focus) terminal.focus();
}
