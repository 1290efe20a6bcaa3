// The commands of a Computer, whoever ran them, newest first.

import { mintRequestId } from "../api.js";
import { button, input, lineForm, notice, region, snippet } from "../controls.js";
import { el, rows } from "../dom.js";
import { poll } from "../lifetime.js";
import { commandOutput } from "./command-output.js";
import { entry, exited } from "./entry.js";

const PAGE = 50;
/** How many of the newest commands are unfolded when they are first seen. */
const UNFOLDED = 3;

const isLive = ({ status }) => status === "running" || status === "accepted";

/** Its icon, tone and words. */
function outcome(command) {
  if (isLive(command)) return ["spinner", "busy", "running"];
  if (command.reason === "timeout") return ["stop", "warn", "timed out"];
  if (command.reason === "cancelled") return ["stop", "plain", "cancelled"];
  if (command.reason === "out_of_memory") return ["cross", "bad", "out of memory"];
  if (command.exitCode === null) return ["question", "warn", "unknown"];
  return exited(command.exitCode);
}

function row(computer, command, unfolded, signal) {
  const { requestId, backend } = command;
  const cancel = button("Cancel", "stop", () => computer.call("commands.cancel", { requestId }), ".small");
  const output = (reading) => commandOutput(computer, requestId, reading);
  const describe = (now) => {
    cancel.hidden = !isLive(now);
    return outcome(now);
  };
  return entry(command, { unfolded, facts: [backend, requestId], actions: [cancel], output, describe, signal });
}

export function timelineTab({ computer, refresh, signal }) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Commands" });
  const cursors = [null];
  let page = { commands: [], nextBefore: null };
  const isNewest = (command) => cursors.length === 1 && page.commands.indexOf(command) < UNFOLDED;
  const make = (command) => row(computer, command, isNewest(command), signal);
  const show = rows(list, (command) => command.requestId, make);

  const turn = (change) => () => {
    change();
    reload();
  };
  const newer = button(
    "Newer",
    null,
    turn(() => cursors.length > 1 && cursors.pop()),
  );
  const older = button(
    "Older",
    null,
    turn(() => cursors.includes(page.nextBefore) || cursors.push(page.nextBefore)),
  );
  const empty = notice(
    "timeline",
    "No commands yet",
    "What an agent, the SDK or the command line runs here appears as it happens.",
    snippet(`hutch run -c ${computer.name} 'echo hello'`),
  );
  const content = region("the commands", el("div", {}, list, el("div.pager", {}, newer, older)), empty);

  async function step() {
    page = await computer.call("commands.list", { limit: PAGE, before: cursors.at(-1) }, signal);
    content.show(page.commands.length > 0 || cursors.length > 1);
    show(page.commands);
    newer.hidden = cursors.length === 1;
    older.hidden = page.nextBefore === null;
  }

  async function run({ command }) {
    const asked = { command, shell: "auto", wholeBudget: true, requestId: mintRequestId() };
    // The first event says that it was admitted. Leaving cancels nothing, and the timeline shows the rest.
    for await (const _ of computer.events("commands.stream", asked)) break;
    cursors.length = 1;
    reload();
    refresh();
  }

  const reload = poll(signal, 1000, step, content.fail);
  const typed = input("command", "Command", {
    class: "mono",
    required: true,
    placeholder: "Run a command in /workspace",
  });
  return [lineForm([typed], "Run", run), content.node];
}
