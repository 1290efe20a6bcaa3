// A Computer's commands, changes to files, process starts and restores, whoever asked for them, newest first.

import { mintRequestId } from "../api.js";
import { badge, button, input, lineForm, notice, region, snippet } from "../controls.js";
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

/** A request that is no command. It has no output. */
function eventRow(event, signal) {
  const words = event.kind === "process" ? "started" : "done";
  const outcomes = { succeeded: ["check", "good", words], failed: ["cross", "bad", event.error ?? "failed"] };
  const describe = () => outcomes[event.status] ?? ["question", "warn", "unknown"];
  const tag = badge(event.kind, "plain");
  return entry({ ...event, command: event.asked }, { tag, facts: [], output: () => null, describe, signal });
}

function row(computer, record, unfolded, signal) {
  if (record.requestId === null) return eventRow(record, signal);
  const command = { ...record, command: record.asked };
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
  let page = { entries: [], nextBefore: null };
  const commands = () => page.entries.filter((each) => each.requestId !== null);
  const isNewest = (command) => cursors.length === 1 && commands().indexOf(command) < UNFOLDED;
  const make = (command) => row(computer, command, isNewest(command), signal);
  const show = rows(list, (each) => each.requestId ?? each.id, make);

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
    page = await computer.call("history.list", { limit: PAGE, before: cursors.at(-1) }, signal);
    content.show(page.entries.length > 0 || cursors.length > 1);
    show(page.entries);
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
