// What a command or a process printed, as a terminal would show it. xterm.js keeps the screen, and this draws it as
// text that wraps and that the browser can search.

import { el } from "./dom.js";
import { ignoreHugeCounts } from "./escapes.js";

const [COLUMNS, ROWS, SCROLLBACK] = [200, 50, 5000];
const SLICE = 16_384;
/** A stream is told from stdout by an attribute that programs do not use: the overline, and for remarks, blinking. */
const MARKS = { stdout: "\x1b[55;25m", stderr: "\x1b[53;25m", remark: "\x1b[0;5m" };

function lookOf(cell) {
  if (cell.isAttributeDefault()) return "";
  const colour = cell.isFgPalette() && cell.getFgColor() < 16 ? ` colour-${cell.getFgColor() % 8}` : "";
  return `${cell.isBlink() ? "remark" : cell.isOverline() ? "stderr" : ""}${colour}${cell.isBold() ? " bold" : ""}`;
}

/** The screen's text, as runs of `[look, text]`. */
function runsOf(buffer) {
  const [runs, cell] = [[["", ""]], buffer.getNullCell()];
  for (let y = 0; y < buffer.length; y += 1) {
    const line = buffer.getLine(y);
    if (y && !line.isWrapped) runs.at(-1)[1] += "\n";
    for (let [x, left] = [0, line.translateToString(true).length]; left > 0 && x < COLUMNS; x += 1) {
      if (!line.getCell(x, cell).getWidth()) continue;
      const [look, text] = [lookOf(cell), cell.getChars() || " "];
      if (look === runs.at(-1)[0]) runs.at(-1)[1] += text;
      else runs.push([look, text]);
      left -= text.length;
    }
  }
  runs.at(-1)[1] = runs.at(-1)[1].trimEnd();
  return runs.filter(([, text]) => text);
}

export class Output {
  #terminal;
  #stream = "stdout";
  #timer = null;
  #restUntil = 0;
  #unawaited = 0;
  #isClosed = false;
  isEmpty = true;

  constructor(label, signal) {
    this.node = el("pre.output", { tabindex: 0, role: "group", "aria-label": label });
    signal.addEventListener("abort", () => this.close());
  }

  async #open() {
    const { Terminal } = await import("./vendor/xterm.js");
    const size = { cols: COLUMNS, rows: ROWS, scrollback: SCROLLBACK };
    const terminal = new Terminal({ ...size, convertEol: true, scrollOnEraseInDisplay: true, logLevel: "off" });
    terminal.parser.registerCsiHandler({ final: "J" }, ([part]) => part === 3); // `clear` hides nothing from a reader.
    terminal.parser.registerEscHandler({ final: "c" }, () => true); // Nor does `reset`.
    ignoreHugeCounts(terminal);
    return terminal;
  }

  /** Await it: it gives a flood no more than half of the page's time. `stream` is `stdout`, `stderr` or `remark`. */
  async write(text, stream = "stdout") {
    if (!text || this.#isClosed) return;
    const terminal = await (this.#terminal ??= this.#open());
    const marked = stream === this.#stream ? text : MARKS[stream] + text;
    [this.#stream, this.isEmpty] = [stream, false];
    for (let at = 0; at < marked.length && !this.#isClosed; at += SLICE) {
      const [slice, began] = [marked.slice(at, at + SLICE), performance.now()];
      const taken = new Promise((done) => terminal.write(slice, done)).then(() => this.#drawSoon(terminal));
      if ((this.#unawaited += slice.length) < SLICE) continue;
      await taken;
      await new Promise((rested) => setTimeout(rested, Math.min(performance.now() - began, 50)));
      this.#unawaited = 0;
    }
  }

  remark = (text) => this.write(`${this.isEmpty ? "" : "\n"}${text}\n`, "remark");

  /** Draw the rest, and free the screen. */
  async close() {
    if (!this.#terminal || this.#isClosed) return;
    this.#isClosed = true;
    const terminal = await this.#terminal;
    await new Promise((done) => terminal.write(MARKS.stdout, done));
    this.#draw(terminal);
    terminal.dispose();
  }

  #drawSoon(terminal) {
    this.#timer ??= setTimeout(() => this.#draw(terminal), this.#restUntil - performance.now());
  }

  /** What has not changed is left alone, and with it the reader's selection. */
  #draw({ buffer }) {
    const [{ node }, began] = [this, performance.now()];
    const follows = node.scrollHeight - node.scrollTop - node.clientHeight < 24;
    this.#timer = clearTimeout(this.#timer);
    const [runs, spans] = [runsOf(buffer.active), [...node.children]];
    node.classList.toggle("trimmed", buffer.active.baseY === SCROLLBACK);
    for (const [at, [look, text]] of runs.entries()) {
      const span = spans[at] ?? node.appendChild(el("span", {}, text));
      const { firstChild: old } = span;
      if (span.className !== look) span.className = look;
      if (!text.startsWith(old.data)) old.data = text;
      else if (text.length > old.length) old.appendData(text.slice(old.length));
    }
    for (const span of spans.slice(runs.length)) span.remove();
    const height = node.scrollHeight;
    if (follows) node.scrollTop = height;
    // Laying out a flood is slow, so it gets no more than a fifth of the page's time.
    this.#restUntil = began + 5 * (performance.now() - began);
  }
}
