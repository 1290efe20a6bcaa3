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

/** Fill `list` with what becomes of each file between two steps. Gives the same as a text, without ignored files. */
async function showEffects(list, computer, since, step) {
  const all = await listChanges(computer, { step, since, ignored: true });
  const changes = all.filter((change) => !change.ignored);
  const line = (change) => el("li.spread", {}, el("code.cut", {}, shortPath(change.path)), changeBadge(change));
  const remarks = [
    !all.length && "No file differs.",
    changes.length > LISTED && `And ${count(changes.length - LISTED, "other file")}.`,
    all.length > changes.length &&
      `${changes.length ? "Also" : "Only"} ${count(all.length - changes.length, "file")} in .git, or ignored by git.`,
  ];
  fill(
    list,
    changes.slice(0, LISTED).map(line),
    remarks.map((text) => text && el("li.dim", {}, text)),
  );
  return JSON.stringify(changes.map(({ path, change }) => [path, change]));
}

export async function askToRewind(computer, { number }, done, signal) {
  const list = el("ul.effects");
  const look = async () => showEffects(list, computer, (await computer.call("steps.get", { step: -1 })).number, number);
  let [shown, sentAs] = [await look(), null];
  signal.throwIfAborted(); // The user has gone elsewhere meanwhile.
  const text = "The files become as they were after it. Processes go on. A rewind can itself be rewound.";
  ask({ title: `Rewind to step ${number}?`, text, fields: [list], verb: "Rewind", danger: true }, async (_, id) => {
    const before = shown;
    if (sentAs !== id) shown = await look(); // A try whose answer was lost may be what has changed them.
    const message = "More has changed since you were asked. Look, and confirm again.";
    if (shown !== before) throw new ApiError({ code: "conflict", message });
    await computer.act("steps.rewind", { step: number, by: BY, touch: true }, (sentAs = id));
    toast(`Rewound to step ${number}.`);
    done();
  });
}

export async function askToRevert(computer, { number }, done, signal) {
  const list = el("ul.effects");
  await showEffects(list, computer, number, number - 1);
  signal.throwIfAborted();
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
