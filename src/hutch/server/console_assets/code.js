// Lines of code with their numbers. They are laid out and coloured a block at a time, as they come into sight.

import { el, fill } from "./dom.js";
import { visible } from "./format.js";

const BLOCK_LINES = 200;
/** A longer line is minified or is data. Its colours would cost much and tell nothing. */
const COLOURED_LENGTH = 1000;
const SHOWN_LENGTH = 20_000;
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#x27;": "'" };

let loading;

/** highlight.js, loaded on first use. */
export function highlighter() {
  const modules = () => Promise.all([import("./vendor/highlight.js"), import("./vendor/highlight-dockerfile.js")]);
  return (loading ??= modules().then(([{ default: library }, { default: dockerfile }]) => {
    library.registerLanguage("dockerfile", dockerfile);
    return library;
  }));
}

/** For each of `lines`, its `[classes, text]` pieces. highlight.js gives markup, which never reaches the page. */
export function coloured(library, path, lines) {
  const parts = path.split("/").at(-1).split(".");
  const language = [parts.at(-1), parts[0]].find(
    (name, at) => library.getLanguage(name) && (!at || /file$/.test(name)),
  );
  if (!language || lines.some((line) => line.length > COLOURED_LENGTH)) return lines.map((line) => [["", line]]);
  const { value } = library.highlight(lines.join("\n"), { language, ignoreIllegals: true });
  const [pieces, open] = [[[]], []];
  for (const [token, classes] of value.matchAll(/<span class="([^"]*)">|<\/span>|\n|[^<\n]+/g)) {
    if (classes !== undefined) open.push(classes);
    else if (token === "</span>") open.pop();
    else if (token === "\n") pieces.push([]);
    else pieces.at(-1).push([open.at(-1) ?? "", token.replace(/&[#\w]+;/g, (entity) => ENTITIES[entity])]);
  }
  return pieces;
}

/** A line's text, as it is safe and quick to show. */
export const readable = (text) =>
  visible(text.length > SHOWN_LENGTH ? `${text.slice(0, SHOWN_LENGTH)}… [the line goes on]` : text);

/**
 * `lines` have `{text, number, before?, kind?}`. `paint(from, to)` gives the pieces for those lines, a list for each.
 * All text is in the page from the start, so the browser's own search finds it.
 */
export function codeBlocks(lines, paint, signal) {
  const starts = new Map();
  const row = ({ number, before, kind }, content) =>
    el("div.line", { "data-number": number, "data-before": before, "data-kind": kind }, content);
  const span = ([classes, text]) => (classes ? el("span", { class: classes }, text) : text);
  const sight = new IntersectionObserver((seen) => {
    for (const { target } of seen.filter((it) => it.isIntersecting)) {
      const from = starts.get(target);
      sight.unobserve(target);
      const painted = paint(from, from + BLOCK_LINES);
      fill(
        target,
        painted.map((pieces, at) => row(lines[from + at], pieces.map(span))),
      );
    }
  });
  for (let from = 0; from < lines.length; from += BLOCK_LINES) {
    const part = lines.slice(from, from + BLOCK_LINES);
    const block = el("div.block", {}, part.map((line) => `${line.text}\n`).join(""));
    block.style.setProperty("--lines", part.length);
    starts.set(block, from);
    sight.observe(block);
  }
  signal.addEventListener("abort", () => sight.disconnect());
  return [...starts.keys()];
}
