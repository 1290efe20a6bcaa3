// One item of the story.

import { mayFork } from "../../access.js";
import { badge, button } from "../../controls.js";
import { el, fill, redraw } from "../../dom.js";
import { count, shortPath, visible } from "../../format.js";
import { changesView } from "../changes.js";
import { entry, exited } from "../entry.js";
import { cellResults } from "./cell.js";
import { commandOutput } from "./command-output.js";
import { isLive, pathsOf } from "./story.js";
import { askToForkAt, askToRevert, askToRewind } from "./undoing.js";

const REASONS = {
  timeout: ["stop", "warn", "timed out"],
  cancelled: ["stop", "plain", "cancelled"],
  sleep: ["moon", "warn", "ended by a sleep"],
  out_of_memory: ["cross", "bad", "out of memory"],
};
const PICTURES = { start: "flag", process: "pulse", rewind: "restore", revert: "restore", restore: "restore" };

/** Its icon, tone and words. */
function outcome(item) {
  if (isLive(item)) return ["spinner", "busy", "running"];
  if (item.status === "unknown") return ["question", "warn", "unknown"];
  if (item.requestId) return REASONS[item.reason] ?? exited(item.exitCode);
  if (item.status === "failed") return ["cross", "bad", `${item.kind} failed`];
  return [PICTURES[item.kind] ?? "pencil", "plain", item.kind];
}

export function titleOf({ kind, asked, input, added, changed, deleted }) {
  if (kind === "start") return "The files at the start";
  if (kind === "background") return "Changed by a process or a terminal";
  if (kind === "rewind") return `Rewound to step ${asked}`;
  if (kind === "revert") return `Reverted step ${asked}`;
  if (kind === "patch" && added?.concat(changed, deleted).length) return [added, changed, deleted].flat().join(" ");
  return input?.to ? `${asked} -> ${input.to}` : asked;
}

function tagsOf({ kind, step }) {
  const paths = step ? pathsOf(step) : [];
  const isNamed = paths.length === 1 && paths[0] === step.asked;
  const files = paths.length === 1 ? shortPath(paths[0]) : count(paths.length + step?.unlisted, "file");
  return [
    kind === "cell" && badge("cell", "label"),
    paths.length > 0 && !isNamed && badge(files, "label"),
    step && el("span.number", { title: `Step ${step.number}` }, `#${step.number}`),
  ];
}

function remarksOn({ error, step }) {
  return [
    error && visible(error),
    step?.by && `Asked for by ${visible(step.by)}.`,
    step?.overlaps && "Something else was under way, and may have made some of these changes.",
    step?.ignored > 0 && `Also ${count(step.ignored, "change")} in .git, or to what git ignores.`,
    step?.skipped.length > 0 && `Left out: ${step.skipped.map(shortPath).join(", ")}.`,
  ].map((text) => text && el("p.aside", {}, text));
}

/** `isHeld()` says that nothing may move now, and `pick(number)` marks a step for a comparison. */
export function storyRow(first, { computer, info, unfolded, isHeld, pick, onToggle, done, signal }) {
  const { requestId, kind } = first;
  const [tag, below, actions] = [el("span.tags"), el("div.below-output"), el("div.actions")];
  const cancel = button("Cancel", "stop", () => computer.call("commands.cancel", { requestId }).then(done), ".small");
  let [item, reading, openings] = [first, null, 0];

  function stepActions(step) {
    const hasChanges = step.number > 0 && (pathsOf(step).length > 0 || step.ignored > 0);
    return [
      button("Compare", "compare", () => pick(step.number), ".small"),
      mayFork(info()) && button("Fork from here", "fork", () => askToForkAt(computer, info(), step), ".small"),
      hasChanges && button("Revert", null, () => askToRevert(computer, step, done, signal), ".small"),
      button("Rewind to here", "restore", () => askToRewind(computer, step, done, signal), ".small"),
    ];
  }

  /** What is known only once it has ended. */
  function drawEnd() {
    const { step } = item;
    redraw(below, [openings, isLive(item), step?.number], () => {
      fill(actions, isLive(item) ? cancel : step && stepActions(step));
      return [
        kind === "cell" && !isLive(item) && cellResults(computer, requestId, reading),
        step && pathsOf(step).length > 0 && changesView(computer, { step: step.number }, reading),
        ...remarksOn(item),
      ];
    });
  }

  function output(life) {
    [reading, openings] = [life, openings + 1];
    drawEnd();
    return el("div", {}, requestId && commandOutput(computer, requestId, isLive(item), life), below);
  }

  function describe(now) {
    item = now;
    cancel.disabled = !isLive(now);
    redraw(tag, now.step?.number ?? null, () => tagsOf(now));
    if (reading && !reading.aborted && !isHeld()) drawEnd();
    return outcome(now);
  }

  const facts = requestId ? [visible(first.cwd ?? "/workspace"), first.backend, requestId] : [];
  const parts = { unfolded, tag, facts, actions, output, describe, onToggle, signal };
  return entry({ ...first, command: titleOf(first) }, parts);
}
