// One file's diff, with syntax colours and the changed words marked.

import { codeBlocks, coloured, highlighter, readable } from "./code.js";
import { el } from "./dom.js";

const MOST_LINES = 100_000;
const KINDS = { "+": "added", "-": "removed", " ": "same", "\\": "note" };

function linesOf(hunks) {
  const lines = [];
  for (let { oldStart: before, newStart: number, lines: texts } of hunks) {
    if (lines.length) lines.push({ kind: "gap", text: "" });
    for (const text of texts) {
      const kind = KINDS[text[0] ?? " "];
      const line = { kind, text: readable(text.slice(1).replace(/\r$/, "")), endsInReturn: text.endsWith("\r") };
      if (kind === "same" || kind === "removed") line.before = before++;
      if (kind === "same" || kind === "added") line.number = number++;
      lines.push(line);
    }
  }
  return lines;
}

/** Where as many lines were added as removed, each is taken for the other's new form. */
function pairUp(lines) {
  const kinds = lines.map((line) => ({ removed: "-", added: "+" })[line.kind] ?? " ").join("");
  for (const { index, 1: removed, 2: added } of kinds.matchAll(/(-+)(\+*)/g)) {
    for (let at = index; removed.length === added.length && at < index + removed.length; at += 1) {
      const [old, now] = [lines[at], lines[at + removed.length]];
      old.pair = now.pair = [old, now];
      if (old.endsInReturn !== now.endsInReturn) (old.endsInReturn ? old : now).text += "␍";
    }
  }
}

/** `pieces` of a line, cut where its changed words begin and end. A line that is mostly new gets no marks. */
function withWords(pieces, { kind, pair: [old, now], text }) {
  const words = globalThis.Diff.diffWordsWithSpace(old.text, now.text, { maxEditLength: 40 }) ?? [];
  const own = words.filter((it) => !(kind === "added" ? it.removed : it.added));
  const mask = own.map((it) => (it.added || it.removed ? "1" : "0").repeat(it.value.length)).join("");
  if (mask.replaceAll("1", "").length < text.length / 3) return pieces;
  let at = 0;
  return pieces.flatMap(([classes, piece]) =>
    [...mask.slice(at, (at += piece.length)).matchAll(/0+|1+/g)].map(({ 0: run, index }) => [
      run[0] === "1" ? `${classes} word` : classes,
      piece.slice(index, index + run.length),
    ]),
  );
}

/** Each side is coloured by itself, since the two together are no program. */
function paint(library, path, lines) {
  const painted = new Map();
  for (const side of ["before", "number"]) {
    const own = lines.filter((line) => line[side]);
    const pieces = coloured(
      library,
      path,
      own.map((line) => line.text),
    );
    own.forEach((line, at) => painted.set(line, line.pair ? withWords(pieces[at], line) : pieces[at]));
  }
  return lines.map((line) => painted.get(line) ?? [["", line.text]]);
}

/** For a git diff of the file at `path`: how many lines it adds and removes, and the nodes that show it. */
export async function fileDiff(path, patch, signal) {
  const [library] = await Promise.all([highlighter(), import("./vendor/diff.js")]); // That one sets `Diff`.
  const note = (text) => el("p.viewer-note", {}, text);
  const [head] = patch.split(/^@@ /m, 1);
  if (/^(GIT binary patch|Binary files )/m.test(head)) return { nodes: [note("It is not text, or is over 8 MiB.")] };
  const [, oldMode, newMode] = /^old mode \d{3}(\d+)\nnew mode \d{3}(\d+)$/m.exec(head) ?? [];
  const all = linesOf(globalThis.Diff.parsePatch(patch).flatMap((file) => file.hunks));
  const lines = all.slice(0, MOST_LINES);
  pairUp(lines);
  const blocks = codeBlocks(lines, (from, to) => paint(library, path, lines.slice(from, to)), signal);
  const nodes = [
    oldMode && note(`Its mode went from ${oldMode} to ${newMode}.`),
    lines.length > 0 && el("div.code.diff", { tabindex: 0, role: "group", "aria-label": "Diff" }, blocks),
    !lines.length && !oldMode && note("No line differs."),
    all.length > lines.length && note(`These are the first ${MOST_LINES.toLocaleString()} lines of the diff.`),
  ];
  const [added, removed] = ["added", "removed"].map((kind) => all.filter((line) => line.kind === kind).length);
  return { added, removed, nodes };
}
