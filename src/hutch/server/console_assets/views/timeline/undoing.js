// Rewind, Revert and Fork from here. Each says what it will do before it does it.

import { ApiError, request } from "../../api.js";
import { toast } from "../../controls.js";
import { ask } from "../../dialogs.js";
import { el, fill } from "../../dom.js";
import { count, shortPath } from "../../format.js";
import { changeBadge, listChanges } from "../changes.js";
import { askForFork } from "../create.js";

const LISTED = 8;
const BY = "console";

/** What becomes of each file between two steps. */
async function effects(computer, since, step) {
  const changes = await listChanges(computer, { step, since });
  const line = (change) => el("li.spread", {}, el("code.cut", {}, shortPath(change.path)), changeBadge(change));
  const more = changes.length > LISTED && el("li.dim", {}, `and ${count(changes.length - LISTED, "other file")}`);
  return changes.length ? [...changes.slice(0, LISTED).map(line), more] : [el("li.dim", {}, "No listed file differs.")];
}

export async function askToRewind(computer, { number }, done) {
  const list = el("ul.effects");
  const newest = () => computer.call("steps.get", { step: -1 });
  let [shown, sentAs] = [await newest(), null];
  fill(list, await effects(computer, shown.number, number));
  const text = "The files become as they were after it, .git too. Processes go on. A rewind can itself be rewound.";
  ask({ title: `Rewind to step ${number}?`, text, fields: [list], verb: "Rewind", danger: true }, async (_, id) => {
    const now = sentAs === id ? shown : await newest();
    const [before, after] = [list.textContent, await effects(computer, (shown = now).number, number)];
    fill(list, after);
    if (list.textContent !== before) {
      throw new ApiError({
        code: "conflict",
        message: "More has changed since you were asked. Look, and confirm again.",
      });
    }
    await computer.act("steps.rewind", { step: number, by: BY }, (sentAs = id));
    toast(`Rewound to step ${number}.`);
    done();
  });
}

export async function askToRevert(computer, { number }, done) {
  const list = el("ul.effects", {}, await effects(computer, number, number - 1));
  const text = "This takes back that step alone, and keeps the later ones. If they conflict, nothing is changed.";
  ask({ title: `Revert step ${number}?`, text, fields: [list], verb: "Revert", danger: true }, async (_, id) => {
    await computer.act("steps.revert", { step: number, by: BY }, id);
    toast(`Reverted step ${number}.`);
    done();
  });
}

/** The snapshot is only the way there. */
export function askToForkAt(computer, info, { number }) {
  const take = (id) => computer.act("steps.snapshot", { step: number }, id);
  askForFork(info, `step ${number}`, take, (snapshot) => request("POST", "snapshots.delete", { snapshot }));
}
