// The commands of a Computer, whoever ran them, newest first.

import { badge, button, input, lineForm, notice, region, snippet } from "../controls.js";
import { el, fill, redraw, rows } from "../dom.js";
import { duration, moment, visible } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { commandOutput } from "./command-output.js";

const PAGE = 50;
const UNFOLDED = 3;
/** How many of the newest commands are unfolded when they are first seen. */

const isLive = ({ status }) => status === "running" || status === "accepted";

/** Its icon, tone and words. */
function outcome(command) {
  if (isLive(command)) return ["spinner", "busy", "running"];
  if (command.reason === "timeout") return ["stop", "warn", "timed out"];
  if (command.reason === "cancelled") return ["stop", "plain", "cancelled"];
  if (command.reason === "out_of_memory") return ["cross", "bad", "out of memory"];
  if (command.exitCode === null) return ["question", "warn", "unknown"];
  return command.exitCode ? ["cross", "bad", `exit ${command.exitCode}`] : ["check", "good", "exit 0"];
}

function entry(computer, command, unfolded, signal) {
  const nextReading = lives(signal);
  const { requestId } = command;
  const text = visible(command.command);
  const [mark, result, took, body] = [el("span.mark"), el("span"), el("span.took"), el("div")];
  const title = el("code.cut", {}, text.slice(0, 400));
  const started = el("span.started", {}, moment(command.startedAt));
  const summary = el("summary", { "data-stop": true }, mark, title, result, took, started, icon("chevron"));
  const cancel = button("Cancel", "stop", () => computer.call("commands.cancel", { requestId }), ".small");
  const where = el("span.cut", {}, `${visible(command.cwd ?? "/workspace")} · ${command.backend} · ${requestId}`);

  function ontoggle() {
    const reading = nextReading();
    if (!details.open) return fill(body);
    const isCut = text.includes("\n") || title.scrollWidth > title.clientWidth;
    const output = commandOutput(computer, requestId, reading);
    fill(body, isCut && el("pre.whole-command", { tabindex: 0 }, text), output, el("footer", {}, where, cancel));
  }

  function update(now) {
    const [picture, tone, words] = outcome(now);
    mark.dataset.tone = tone;
    redraw(mark, picture, () => icon(picture));
    redraw(result, words, () => badge(words, tone));
    const end = isLive(now) ? Date.now() : now.endedAt;
    took.textContent = end === null ? "" : duration(end - now.startedAt);
    cancel.hidden = !isLive(now);
  }

  const details = el("details", { open: unfolded, ontoggle }, summary, body);
  return { node: el("li", {}, details), update, remove: nextReading };
}

export function timelineTab({ computer, refresh, signal }) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Commands" });
  const cursors = [null];
  let page = { commands: [], nextBefore: null };
  const isNewest = (command) => cursors.length === 1 && page.commands.indexOf(command) < UNFOLDED;
  const show = rows(list, (it) => it.requestId, (it) => entry(computer, it, isNewest(it), signal));

  const turn = (change) => () => {
    change();
    reload();
  };
  const newer = button("Newer", "back", turn(() => cursors.length > 1 && cursors.pop()));
  const older = button("Older", "chevron", turn(() => cursors.includes(page.nextBefore) || cursors.push(page.nextBefore)));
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
    const asked = { command, shell: "auto", wholeBudget: true };
    // The first event says that it was admitted. Leaving cancels nothing, and the timeline shows the rest.
    for await (const _ of computer.events("commands.stream", asked)) break;
    cursors.length = 1;
    reload();
    refresh();
  }

  const reload = poll(signal, 1000, step, content.fail);
  const typed = input("command", "Command", { class: "mono", required: true, placeholder: "Run a command in /workspace" });
  return [lineForm([typed], "Run", run), content.node];
}
