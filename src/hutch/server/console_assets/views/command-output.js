// The output of one command: live while it runs, and else as the host has kept it.

import { bytesOf } from "../api.js";
import { el, fill } from "../dom.js";
import { size } from "../format.js";
import { poll } from "../lifetime.js";
import { Output } from "../output.js";

// A browser opens six connections to a host, over all its tabs, and a followed command holds one. So commands take
// short turns at a few of them, and other requests always get through.
const TURN_MS = 2000;
const waiting = [];
let free = 3;

async function inTurn(work) {
  if (free) free -= 1;
  else await new Promise((resolve) => waiting.push(resolve));
  const turn = new AbortController();
  const timer = setTimeout(() => turn.abort(), TURN_MS);
  try {
    return await work(turn.signal);
  } catch (error) {
    if (!turn.signal.aborted) throw error;
  } finally {
    clearTimeout(timer);
    if (waiting.length) waiting.shift()();
    else free += 1;
  }
}

export function commandOutput(computer, requestId, signal) {
  const node = el("div");
  const shown = new Output("Output");
  const streams = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const offsets = { stdoutOffset: 0, stderrOffset: 0 };
  const say = (text) => shown.isEmpty && node.textContent !== text && fill(node, el("p.no-output", {}, text));
  const reveal = () => shown.isEmpty || shown.node.isConnected || fill(node, shown.node);
  let isLive = false;

  function conclude({ status, output }) {
    if (output) say("It printed nothing.");
    else if (status === "unknown") say("The guest was lost while this ran, so nobody saw how it ended.");
    else say("Its output is no longer kept.");
  }

  function add({ stream, offset, data }) {
    const [bytes, missed] = [bytesOf(data), offset - offsets[`${stream}Offset`]];
    if (missed > 0) shown.remark(`[${size(missed)} not shown]`);
    offsets[`${stream}Offset`] = offset + bytes.length;
    shown.write(streams[stream].decode(bytes, { stream: true }), stream);
    reveal();
  }

  /** Gives the result, if it came during this turn. */
  async function follow(turn) {
    const events = computer.events("commands.follow", { requestId, ...offsets }, AbortSignal.any([signal, turn]));
    for await (const { chunk, result } of events) {
      if (result) return result;
      if (chunk) add(chunk);
      else say("Nothing printed yet.");
    }
  }

  function showKept({ stdout, stderr }) {
    shown.write(stdout && stderr && !stdout.endsWith("\n") ? `${stdout}\n` : stdout);
    shown.write(stderr, "stderr");
    reveal();
  }

  async function step() {
    let result = isLive ? null : await computer.call("commands.status", { requestId }, signal);
    isLive ||= result.status === "running" || result.status === "accepted";
    if (isLive) {
      do result = await inTurn(follow);
      while (!result && !document.hidden);
    } else if (result.output) showKept(result.output);
    if (result) conclude(result);
    return !result;
  }

  say("Loading…");
  poll(signal, 1000, step, (error) => say(error.message));
  return node;
}
