// The output of one command: live while it runs, and else as the host has kept it.

import { bytesOf } from "../../api.js";
import { el, fill } from "../../dom.js";
import { size } from "../../format.js";
import { poll } from "../../lifetime.js";
import { Output } from "../../output.js";

/** Of a flood, the rest would only scroll away. */
const MOST_AT_ONCE = 128 * 1024;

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

/** While it `isLive` its box keeps one height, so that what it prints moves no other row. */
export function commandOutput(computer, requestId, isLive, signal) {
  const node = el("div", { class: isLive && "steady" });
  const shown = new Output("Output", signal);
  const streams = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const offsets = { stdoutOffset: 0, stderrOffset: 0 };
  const say = (text) => shown.isEmpty && node.textContent !== text && fill(node, el("p.no-output", {}, text));

  function conclude({ status, output }) {
    if (output) say("It printed nothing.");
    else if (status === "unknown") say("The guest was lost while this ran, so nobody saw how it ended.");
    else say("Its output is no longer kept.");
    shown.close();
  }

  async function add({ stream, offset, data }) {
    const all = bytesOf(data);
    const bytes = all.subarray(-MOST_AT_ONCE);
    const missed = offset + all.length - bytes.length - offsets[`${stream}Offset`];
    offsets[`${stream}Offset`] = offset + all.length;
    if (missed > 0) await shown.remark(`[${size(missed)} not shown]`);
    await shown.write(streams[stream].decode(bytes, { stream: true }), stream);
    if (!shown.isEmpty && !shown.node.isConnected) fill(node, shown.node);
  }

  /** Gives the result, if it came during this turn. */
  async function follow(turn) {
    const life = AbortSignal.any([signal, turn]);
    for await (const { chunk, result } of computer.events("commands.follow", { requestId, ...offsets }, life)) {
      if (result) return result;
      if (chunk) await add(chunk);
      else say("Nothing printed yet.");
      life.throwIfAborted();
    }
  }

  async function step() {
    let result;
    do result = await (isLive ? inTurn(follow) : follow(signal));
    while (!result && !document.hidden);
    if (result) conclude(result);
    return !result;
  }

  say("Loading…");
  poll(signal, 1000, step, (error) => say(error.message));
  return node;
}
