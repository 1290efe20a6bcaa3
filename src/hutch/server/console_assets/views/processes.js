// Long-running processes and their logs.

import { badge, button, input, lineForm, notice, region, snippet } from "../controls.js";
import { el, fill, redraw, rows } from "../dom.js";
import { duration, moment, size, visible } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { Output } from "../output.js";
import { openPreview } from "./previews.js";

const WINDOW_BYTES = 65_536;

/** Its icon, tone and words. */
function outcome({ state, exitCode }) {
  if (state === "running") return ["pulse", "busy", "running"];
  if (state === "uncertain") return ["question", "warn", "uncertain"];
  if (exitCode === null) return ["stop", "plain", "ended"];
  return exitCode ? ["cross", "bad", `exit ${exitCode}`] : ["check", "good", "exit 0"];
}

/** The log's end, and what follows it. It is polled, because a stream would hold one of a browser's six connections. */
function log(computer, id, isOver, signal) {
  const node = el("div");
  const shown = new Output("Log");
  const say = (text) => shown.isEmpty && fill(node, el("p.no-output", {}, text));
  let [offset, behind] = [null, true];

  async function step() {
    const wasOver = isOver();
    const asked = { id, limit: WINDOW_BYTES, offset: behind ? null : offset };
    const logs = await computer.call("processes.logs", asked, signal);
    if (logs.offset > (offset ?? 0)) shown.remark(`[${size(logs.offset - (offset ?? 0))} not shown]`);
    shown.write(logs.text);
    offset = logs.nextOffset;
    behind = logs.totalBytes - offset > 2 * WINDOW_BYTES;
    say(wasOver ? "It printed nothing." : "Nothing printed yet.");
    if (!shown.isEmpty && !shown.node.isConnected) fill(node, shown.node);
    return !wasOver || (logs.text !== "" && offset < logs.totalBytes);
  }

  say("Loading…");
  poll(signal, 700, step, (error) => say(error.message));
  return node;
}

function entry(computer, process, unfolded, reload, signal) {
  const nextReading = lives(signal);
  const { id, port } = process;
  const text = visible(process.command);
  const [mark, result, took, body] = [el("span.mark"), el("span.spread"), el("span.took"), el("div")];
  const title = el("code.cut", {}, text.slice(0, 400));
  const started = el("span.started", {}, moment(process.startedAt));
  const summary = el("summary", { "data-stop": true }, mark, title, result, took, started, icon("chevron"));
  const kill = button("Stop", "stop", () => computer.call("processes.kill", { id }).then(reload), ".small");
  const preview = button("Open preview", "external", () => openPreview(computer, port), ".small");
  const where = el("span.cut", {}, `${visible(process.cwd ?? "/workspace")} · ${id}`);
  let latest = process;

  function ontoggle() {
    const reading = nextReading();
    if (!details.open) return fill(body);
    const isCut = text.includes("\n") || title.scrollWidth > title.clientWidth;
    const output = log(computer, id, () => latest.state === "exited" && latest.sync !== "pending", reading);
    const footer = el("footer", {}, where, preview, kill);
    fill(body, isCut && el("pre.whole-command", { tabindex: 0 }, text), output, footer);
  }

  function update(now) {
    const [picture, tone, words] = outcome((latest = now));
    mark.dataset.tone = tone;
    redraw(mark, picture, () => icon(picture));
    redraw(result, words, () => [port && badge(`port ${port}`, "label"), badge(words, tone)]);
    const end = now.state === "running" ? Date.now() : now.endedAt;
    took.textContent = end === null ? "" : duration(end - now.startedAt);
    kill.hidden = now.state === "exited";
    preview.hidden = !port || now.state !== "running";
  }

  const details = el("details", { open: unfolded, ontoggle }, summary, body);
  return { node: el("li", {}, details), update, remove: nextReading };
}

export function processesTab({ computer, refresh, signal }) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Processes" });
  let newest;
  const make = (it) => entry(computer, it, it === newest, reload, signal);
  const show = rows(list, (it) => it.id, make);
  const empty = notice(
    "pulse",
    "No processes",
    "A process runs for as long as it likes and keeps a log. Start servers and watchers this way.",
    snippet("python3 -m http.server 3000"),
  );
  const content = region("the processes", list, empty);

  async function step() {
    const { processes } = await computer.call("processes.list", {}, signal);
    [newest] = processes.sort((one, other) => other.startedAt - one.startedAt);
    content.show(processes.length > 0);
    show(processes);
  }

  async function start({ command, port }) {
    await computer.call("processes.start", { command, port: Number(port) || null });
    reload();
    refresh();
  }

  const reload = poll(signal, 1500, step, content.fail);
  const inputs = [
    input("command", "Command", { class: "mono", required: true, placeholder: "Start a process in /workspace" }),
    input("port", "Port", { class: "short", type: "number", min: 1, max: 65535, placeholder: "Port" }),
  ];
  return [lineForm(inputs, "Start", start), content.node];
}
