// What a cell showed: its charts, its values and its error.

import { bytesOf } from "../../api.js";
import { el, fill } from "../../dom.js";
import { Output } from "../../output.js";
import { picture } from "../../picture.js";

const MOST_RESULTS = 50;

async function printed(label, text, stream, signal) {
  const shown = new Output(label, signal);
  await shown.write(text, stream);
  shown.close();
  return shown.node;
}

async function chart(forms) {
  const type = ["png", "jpeg"].find((it) => forms[`image/${it}`]);
  return type && picture(bytesOf(forms[`image/${type}`]), type, "What the cell drew");
}

/** Its picture if it has one, and else its text. A guest's HTML and SVG are never drawn. */
async function result(forms, signal) {
  const drawn = await chart(forms).catch(() => null); // A cell can give anything for base64.
  const text = forms["text/plain"] ?? Object.values(forms)[0];
  return drawn || printed("Result", typeof text === "string" ? text : JSON.stringify(text), "stdout", signal);
}

export function cellResults(computer, requestId, signal) {
  const node = el("div.results");

  async function load() {
    const { results, error } = await computer.call("code.status", { requestId }, signal);
    const shown = results.slice(0, MOST_RESULTS).map((forms) => result(forms, signal));
    const left = results.length - shown.length;
    if (left) shown.push(el("p.no-output", {}, `${left} more are not shown.`));
    if (error) shown.push(printed("Error", error.traceback || `${error.name}: ${error.value}`, "stderr", signal));
    fill(node, await Promise.all(shown));
  }

  load().catch((error) => signal.aborted || fill(node, el("p.no-output", {}, error.message)));
  return node;
}
