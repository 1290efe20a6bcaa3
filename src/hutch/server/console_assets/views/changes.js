// What a step, or a range of steps, did to the files: a list of them, each of which unfolds to its diff.

import { badge, button, failure, loading } from "../controls.js";
import { fileDiff } from "../diff.js";
import { el, fill } from "../dom.js";
import { count, shortPath, visible } from "../format.js";
import { icon } from "../icons.js";
import { address } from "../routes.js";

const PAGE = 100;
const UNFOLDED = 5;
const TONES = { added: "good", deleted: "bad", modified: "plain" };

/** `range` is the input of `steps.changes`. A folder that came or went is listed only if nothing in it is. */
export async function listChanges(computer, range, signal) {
  const all = [];
  for await (const change of computer.events("steps.changes", range, signal)) all.push(change);
  const parents = new Set(all.map(({ path }) => path.slice(0, path.lastIndexOf("/"))));
  return all.filter((it) => it.type !== "directory" || it.change === "modified" || !parents.has(it.path));
}

export const changeBadge = ({ change, type }) => badge(type === "file" ? change : `${change} ${type}`, TONES[change]);

function fileRow(computer, range, change, isOpen, signal) {
  const { path, type, rawPath } = change;
  const [tally, body] = [el("span.tally"), el("div")];

  async function load() {
    if (type === "directory" || rawPath) {
      return fill(
        body,
        el("p.viewer-note", {}, rawPath ? "Its name is not UTF-8. The patch has its diff." : "A folder."),
      );
    }
    fill(body, loading());
    const patch = await computer.download("steps.patch", { ...range, path, ignored: true }, signal);
    const { added, removed, nodes } = await fileDiff(path, await patch.text(), signal);
    fill(tally, added > 0 && el("ins", {}, `+${added}`), removed > 0 && el("del", {}, `−${removed}`));
    fill(body, nodes);
  }

  const ontoggle = () =>
    body.firstChild || load().catch((error) => signal.aborted || fill(body, failure("Could not load the diff", error)));
  const href = address(computer.name, "files", { file: path, step: range.step });
  const link = type === "file" && change.change !== "deleted" && el("a", { href }, "Open");
  const name = el("code.cut", { title: visible(path) }, shortPath(path));
  const summary = el("summary", {}, icon("chevron"), name, tally, changeBadge(change), link);
  return el("details.change", { open: isOpen && type !== "directory", ontoggle }, summary, body);
}

export function changesView(computer, range, signal) {
  const node = el("div.changes", { role: "group", "aria-label": "Changed files" }, loading());

  function showFrom(changes, from) {
    const page = changes.slice(from, from + PAGE);
    const left = changes.length - from - page.length;
    const next = () => more.replaceWith(...showFrom(changes, from + PAGE));
    const more = button(`Show more of ${count(left, "other file")}`, null, next, ".small");
    const list = page.map((change, at) => fileRow(computer, range, change, from + at < UNFOLDED, signal));
    return left ? [...list, more] : list;
  }

  listChanges(computer, range, signal).then(
    (changes) => fill(node, changes.length ? showFrom(changes, 0) : el("p.no-output", {}, "No file differs.")),
    (error) => signal.aborted || fill(node, failure("Could not load the changes", error)),
  );
  return node;
}
