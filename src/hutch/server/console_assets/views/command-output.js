// The output of one command: live while it runs, and else as the host has kept it.

import { bytesOf } from "../api.js";
import { el, fill } from "../dom.js";
import { size } from "../format.js";
import { lives, poll } from "../lifetime.js";
import { Output } from "../output.js";

/** A browser opens six connections to a host, over all its tabs. Each followed command holds one. */
const MOST_FOLLOWED = 3;
let followed = 0;

export function commandOutput(computer, requestId, signal) {
  const node = el("div");
  const nextStream = lives(signal);
  const say = (text) => fill(node, el("p.no-output", {}, text));

  function showKept({ status, output }) {
    if (status === "unknown") return say("The guest was lost while this ran, so nobody saw how it ended.");
    if (!output) return say("Its output is no longer kept.");
    if (!output.stdout && !output.stderr) return say("It printed nothing.");
    const shown = new Output("Output");
    shown.write(output.stdout);
    shown.write(output.stdout && output.stderr && !output.stdout.endsWith("\n") ? "\n" : "");
    shown.write(output.stderr, "stderr");
    fill(node, shown.node);
  }

  async function follow() {
    const shown = new Output("Output");
    const [stdout, stderr] = [1, 2].map(() => ({ decoder: new TextDecoder(), offset: 0 }));
    for await (const { chunk, result } of computer.events("commands.follow", { requestId }, nextStream())) {
      if (result) {
        if (shown.isEmpty) showKept(result);
        return false;
      }
      if (!chunk) continue;
      const [stream, bytes] = [{ stdout, stderr }[chunk.stream], bytesOf(chunk.data)];
      if (chunk.offset > stream.offset) shown.remark(`[${size(chunk.offset - stream.offset)} no longer kept]`);
      stream.offset = chunk.offset + bytes.length;
      shown.write(stream.decoder.decode(bytes, { stream: true }), chunk.stream);
      if (!shown.node.isConnected) fill(node, shown.node);
    }
    return true;
  }

  async function step() {
    const result = await computer.call("commands.status", { requestId }, signal);
    if (result.status !== "running" && result.status !== "accepted") {
      showKept(result);
      return false;
    }
    if (followed >= MOST_FOLLOWED) return say("Its output appears when it ends, or when you fold another command.");
    if (!node.querySelector(".output")) say("Nothing printed yet.");
    followed += 1;
    try {
      return await follow();
    } catch (error) {
      if (error.name !== "AbortError") throw error;
    } finally {
      followed -= 1;
    }
  }

  say("Loading…");
  document.addEventListener("visibilitychange", () => document.hidden && nextStream(), { signal });
  poll(signal, 1000, step, (error) => node.querySelector(".output") || say(error.message));
  return node;
}
