// Long-running processes and their logs.

import { badge, button, commandBox, input, lineForm, notice, region, snippet } from "../controls.js";
import { el, fill } from "../dom.js";
import { size, visible } from "../format.js";
import { poll } from "../lifetime.js";
import { Output } from "../output.js";
import { rows } from "../rows.js";
import { entry, exited } from "./entry.js";
import { openPreview } from "./previews.js";

const WINDOW_BYTES = 65_536;

/** Its icon, tone and words. */
function outcome({ state, exitCode, sync, stopped }) {
  if (state === "running") return ["pulse", "busy", "running"];
  if (state === "uncertain") return ["question", "warn", "uncertain"];
  if (sync === "pending") return ["pulse", "busy", "in the background"]; // Its shell has left children running.
  if (stopped) return ["stop", "plain", "stopped"];
  return exitCode === null ? ["stop", "plain", "ended"] : exited(exitCode);
}

/** The log's end, and what follows it. It is polled, because a stream would hold one of a browser's six connections. */
function log(computer, id, isOver, signal) {
  const node = el("div", { class: !isOver() && "steady" });
  const shown = new Output("Log", signal);
  const say = (text) => shown.isEmpty && fill(node, el("p.no-output", {}, text));
  let [offset, behind] = [null, true];

  async function step() {
    const wasOver = isOver();
    const asked = { id, limit: WINDOW_BYTES, offset: behind ? null : offset };
    const logs = await computer.call("processes.logs", asked, signal);
    if (logs.offset > (offset ?? 0)) await shown.remark(`[${size(logs.offset - (offset ?? 0))} not shown]`);
    await shown.write(logs.text);
    offset = logs.nextOffset;
    behind = logs.totalBytes - offset > 2 * WINDOW_BYTES;
    say(wasOver ? "It printed nothing." : "Nothing printed yet.");
    if (!shown.isEmpty && !shown.node.isConnected) fill(node, shown.node);
    const hasMore = !wasOver || (logs.text !== "" && offset < logs.totalBytes);
    if (!hasMore) shown.close();
    return hasMore;
  }

  say("Loading…");
  poll(signal, 700, step, (error) => say(error.message));
  return node;
}

function row(computer, process, unfolded, reload, signal) {
  const { id, port, requestScope } = process;
  const kill = button("Stop", "stop", () => computer.call("processes.kill", { id }).then(reload), ".small");
  const preview = button("Open preview", "external", () => openPreview(computer, port), ".small");
  let isOver = false;
  const output = (reading) => log(computer, id, () => isOver, reading);
  const describe = (now) => {
    isOver = now.state === "exited" && now.sync !== "pending";
    kill.hidden = isOver;
    preview.hidden = !port || now.state !== "running";
    return outcome(now);
  };
  const tag = port && badge(`port ${port}`, "label");
  const facts = [visible(process.cwd ?? "/workspace"), id, requestScope !== "default" && visible(requestScope)];
  return entry(process, {
    unfolded,
    tag,
    facts,
    actions: el("div.actions", {}, preview, kill),
    output,
    describe,
    signal,
  });
}

export function processesTab({ computer, refresh, signal }) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Processes" });
  let newest;
  const make = (it) => row(computer, it, it === newest, reload, signal);
  const show = rows(list, (it) => it.id, make);
  const empty = notice(
    "pulse",
    "No processes",
    "A process runs for as long as it likes and keeps a log. Start servers and watchers this way.",
    snippet("python3 -m http.server 3000"),
  );
  const content = region("the processes", list, empty);

  async function step() {
    const processes = [];
    for (const requestScope of (await computer.call("processes.scopes", {}, signal)).scopes) {
      const listed = await computer.call("processes.list", { requestScope }, signal);
      processes.push(...listed.processes.map((process) => ({ ...process, requestScope })));
    }
    [newest] = processes.sort((one, other) => other.startedAt - one.startedAt);
    content.show(processes.length > 0);
    show(processes);
  }

  async function start({ command, port }, requestId) {
    await computer.call("processes.start", { command, port: Number(port) || null, requestId });
    reload();
    refresh();
  }

  const reload = poll(signal, 1500, step, content.fail);
  const inputs = [
    commandBox("Start a process in /workspace"),
    input("port", "Port", { class: "short", type: "number", min: 1, max: 65535, placeholder: "Port" }),
  ];
  return [lineForm(inputs, "Start", start), content.node];
}
