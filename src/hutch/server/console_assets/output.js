// What a command or a process printed. Colours are kept, and every other escape sequence is dropped.

import { el } from "./dom.js";

const KEPT_CHARACTERS = 200_000;
const KEPT_PIECES = 4000;
const SEQUENCE = /\x1b(?:\[([0-?]*)[ -/]*([@-~])|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])/g;
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}|[ -/]|\][^\x07\x1b\n]{0,2048}\x1b?)?$/;
const CONTROLS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f]/g;

function restyle(style, parameters) {
  const codes = parameters.split(";").map(Number);
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) Object.assign(style, { colour: null, bold: false });
    else if (code === 1 || code === 22) style.bold = code === 1;
    else if (code >= 30 && code <= 37) style.colour = code - 30;
    else if (code >= 90 && code <= 97) style.colour = code - 90;
    else if (code === 38 || code === 39) style.colour = null;
    if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
  }
}

export class Output {
  #streams = new Map();
  #pieces = [];
  #length = 0;
  #returned = false;
  #shortened = new Set();
  #scheduled = false;
  #restUntil = 0;
  #trimmed = false;

  constructor(label) {
    this.node = el("pre.output", { tabindex: 0, role: "group", "aria-label": label });
  }

  get isEmpty() {
    return this.#pieces.length === 0;
  }

  /** `stream` is `stdout`, `stderr`, or `remark` for the console's own words. */
  write(text, stream = "stdout") {
    if (!this.#streams.has(stream)) this.#streams.set(stream, { held: "", colour: null, bold: false });
    const state = this.#streams.get(stream);
    const whole = state.held + text;
    state.held = UNFINISHED.exec(whole.slice(-4096))?.[0] ?? "";
    const ready = whole.slice(0, whole.length - state.held.length);
    let from = 0;
    for (const found of ready.matchAll(SEQUENCE)) {
      this.#add(ready.slice(from, found.index), stream, state);
      if (found[2] === "m") restyle(state, found[1]);
      from = found.index + found[0].length;
    }
    this.#add(ready.slice(from), stream, state);
    this.#trim();
    if (!this.#scheduled) setTimeout(() => this.#draw(), this.#restUntil - performance.now());
    this.#scheduled = true;
  }

  remark(text) {
    const onNewLine = this.#pieces.at(-1)?.text.endsWith("\n") ?? true;
    this.write(`${onNewLine ? "" : "\n"}${text}\n`, "remark");
  }

  #add(text, stream, { colour, bold }) {
    const look = [stream, colour !== null && `colour-${colour}`, bold && "bold"].filter(Boolean).join(" ");
    for (const [index, part] of text.replace(CONTROLS, "").split("\r").entries()) {
      this.#returned ||= index > 0;
      if (!part) continue;
      if (this.#returned && !part.startsWith("\n")) this.#eraseLine();
      this.#returned = false;
      this.#pieces.push({ text: part, look, node: null });
      this.#length += part.length;
    }
  }

  /** A progress bar redraws itself after a carriage return. */
  #eraseLine() {
    for (let last; (last = this.#pieces.at(-1)) && !last.text.endsWith("\n");) {
      this.#shorten(last, last.text.slice(0, last.text.lastIndexOf("\n") + 1));
      if (!last.text) this.#pieces.pop();
    }
  }

  #trim() {
    let first = 0;
    while (this.#length > KEPT_CHARACTERS || this.#pieces.length - first > KEPT_PIECES) {
      const piece = this.#pieces[first];
      const tooMany = this.#pieces.length - first > KEPT_PIECES;
      this.#shorten(piece, tooMany ? "" : piece.text.slice(this.#length - KEPT_CHARACTERS));
      if (!piece.text) first += 1;
      this.#trimmed = true;
    }
    this.#pieces.splice(0, first);
  }

  #shorten(piece, text) {
    this.#length -= piece.text.length - text.length;
    piece.text = text;
    if (piece.node) this.#shortened.add(piece);
  }

  #draw() {
    const [{ node }, began] = [this, performance.now()];
    const follows = node.scrollHeight - node.scrollTop - node.clientHeight < 24;
    this.#scheduled = false;
    node.classList.toggle("trimmed", this.#trimmed);
    for (const piece of this.#shortened) {
      if (piece.text) piece.node.textContent = piece.text;
      else piece.node.remove();
    }
    this.#shortened.clear();
    for (const piece of this.#pieces.filter((it) => !it.node)) {
      node.append((piece.node = el("span", { class: piece.look }, piece.text)));
    }
    const height = node.scrollHeight;
    if (follows) node.scrollTop = height;
    // Laying out a flood is slow, so it gets no more than a fifth of the page's time.
    this.#restUntil = began + 5 * (performance.now() - began);
  }
}
