// One file, as it is or as it was after a step: its text or its picture, and the steps that changed it.

import { codeBlocks, coloured, highlighter, readable } from "../../code.js";
import { button, failure, loading, notice } from "../../controls.js";
import { el, fill } from "../../dom.js";
import { moment, oneLine, size, visible } from "../../format.js";
import { PICTURES, picture } from "../../picture.js";
import { amended } from "../../routes.js";
import { changesView } from "../changes.js";
import { titleOf } from "../timeline/row.js";

const MAX_PICTURE_BYTES = 64 * 2 ** 20;
const MAX_TEXT_BYTES = 2 ** 20;
/** A longer text is coloured a block at a time, which gets a comment or a string wrong if it spans two. */
const WHOLLY_COLOURED_LINES = 3000;
/** The kinds of step whose title says what they are. */
const SELF_NAMING = ["command", "start", "background", "rewind", "revert"];

/** The text, and its encoding if that is not UTF-8. Null if it is not text. */
function decode(bytes, isCut) {
  const wide = { "255,254": "UTF-16LE", "254,255": "UTF-16BE" }[bytes.subarray(0, 2).join()];
  if (!wide && bytes.includes(0)) return null;
  try {
    return [new TextDecoder(wide, { fatal: !wide }).decode(bytes, { stream: isCut }), wide];
  } catch {
    return [new TextDecoder("latin1").decode(bytes), "Latin-1, which is a guess: it is not valid UTF-8"];
  }
}

async function text(path, bytes, isCut, signal) {
  if (!bytes.length) return notice("file", "This file is empty", "It has no bytes.");
  const [content, encoding] = decode(bytes, isCut) ?? [];
  if (content === undefined) return notice("file", "This is not text", "Download it to open it.");
  const library = await highlighter();
  const texts = content
    .replace(/\r?\n$/, "")
    .split(/\r?\n/)
    .map(readable);
  const whole = texts.length <= WHOLLY_COLOURED_LINES && coloured(library, path, texts);
  const paint = (from, to) => (whole ? whole.slice(from, to) : coloured(library, path, texts.slice(from, to)));
  const blocks = codeBlocks(
    texts.map((line, at) => ({ text: line, number: at + 1 })),
    paint,
    signal,
  );
  return [
    el("div.code.source", { tabindex: 0, role: "group", "aria-label": "Content" }, blocks),
    encoding && el("p.viewer-note", {}, `Read as ${encoding}.`),
    isCut && el("p.viewer-note", {}, `This is the first ${size(bytes.length)}. Download the file for the rest.`),
  ];
}

/** The steps that changed it, newest first, with the one that is shown unfolded to its diff. */
async function history(computer, path, shown, signal) {
  const found = [];
  for (let after = -1; after !== null;) {
    const page = await computer.call("steps.list", { path, after, limit: 1000 }, signal);
    found.push(...page.steps);
    after = page.nextAfter;
  }
  const row = (step) => {
    const link = el(
      "a",
      {
        href: amended({ step: step.number, view: "history" }),
        "data-stop": true,
        "aria-current": step.number === shown && "true",
      },
      el("span.number", {}, `#${step.number}`),
      el("code.cut", {}, !SELF_NAMING.includes(step.kind) && `${step.kind} `, oneLine(visible(titleOf(step)))),
      el("small", {}, moment(step.endedAt)),
    );
    if (step.number !== shown) return el("li", {}, link);
    const whole = el("a.button.small", { href: amended({ step: shown, view: null }) }, "The whole file then");
    return el("li", {}, link, changesView(computer, { step: shown, path, ignored: true }, signal), whole);
  };
  if (!found.length)
    return notice("timeline", "No step has changed it", "Steps cover /workspace and the plan's paths.");
  return el("ol.versions", { "data-list": true, "aria-label": "History" }, found.reverse().map(row));
}

/** `query` may have a `step`, and `view=history`. Gives its nodes. */
export function viewer({ computer, info }, path, query, signal) {
  const name = path.split("/").at(-1);
  const step = query.has("step") ? Number(query.get("step")) : null;
  const isHistory = query.get("view") === "history";
  const source = step === null ? ["files.download", { path }] : ["steps.read", { path, step }];
  const facts = el("small.cut", {}, step !== null && `After step ${step}`);
  const body = el("div.viewer-body", {}, loading());

  async function content() {
    if (step === null) {
      const {
        size: bytes,
        mode,
        modifiedAt,
      } = await computer.call("files.stat", { path, followSymlinks: true }, signal);
      facts.textContent = `${size(bytes)} · ${mode.toString(8)} · changed ${moment(modifiedAt)}`;
    }
    const type = PICTURES.get(name.split(".").at(-1).toLowerCase());
    const { bytes, isCut } = await computer.start(...source, type ? MAX_PICTURE_BYTES : MAX_TEXT_BYTES, signal);
    if (type && isCut) return notice("file", "This picture is too large to show", "Download it to open it.");
    const drawn = type && (await picture(bytes, type, visible(path)));
    return drawn || text(path, bytes.subarray(0, MAX_TEXT_BYTES), isCut || bytes.length > MAX_TEXT_BYTES, signal);
  }

  (isHistory ? history(computer, path, step, signal) : content()).then(
    (nodes) => fill(body, nodes),
    (error) => signal.aborted || fill(body, failure("Could not read this file", error)),
  );
  const link = (label, changes) => el("a.button.small", { href: amended(changes) }, label);
  const bar = el(
    "div.bar",
    {},
    el("h2.cut", {}, visible(name)),
    facts,
    (isHistory || step !== null) && link("Now", { step: null, view: null }),
    !isHistory && info().plan.steps && link("History", { view: "history" }),
    !isHistory && button("Download", "download", () => computer.saveAs(name, ...source), ".small"),
  );
  return [bar, body];
}
