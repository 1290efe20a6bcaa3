// Uploads: one queue for the page, which goes on wherever the user goes, and a tray with each file's result.

import { button, iconButton } from "../../controls.js";
import { el, fill, write } from "../../dom.js";
import { count, shortPath, size } from "../../format.js";
import { session } from "../../session.js";

/** Fires `arrived`, with the Computer's name in `detail`, when the queue has run out. */
export const uploads = new EventTarget();

const [title, list, bar] = [el("b.cut", { role: "status" }), el("ul"), el("progress")];
const stop = button("Stop", null, stopAll, ".small");
const retry = button("Try again", null, retryFailed, ".small");
const dismiss = iconButton("Dismiss the uploads", "close", clear);
const head = el("header.spread", {}, title, stop, retry, dismiss);
const tray = el("section.tray.card", { "aria-label": "Uploads" }, head, bar, list);

let [jobs, next, sending] = [[], 0, null];
const failed = new Set();

function draw(sentBytes = 0) {
  const tally = `${next - failed.size} of ${count(jobs.length, "item")}`;
  write(title, `${sending ? "Uploading:" : "Uploaded"} ${tally}${failed.size ? `, and ${failed.size} failed` : ""}`);
  [stop.hidden, retry.hidden, dismiss.hidden, bar.hidden] = [!sending, sending || !failed.size, sending, !sending];
  Object.assign(bar, { max: jobs.length, value: next + sentBytes / (jobs[next]?.file?.size || 1) });
}

function say(job, tone, words) {
  job.state.dataset.tone = tone;
  write(job.state, words);
  if (tone === "bad") list.prepend(job.node);
}

async function send(job, signal) {
  const { computer, path, file } = job;
  const onProgress = (bytes) => {
    say(job, "busy", `${size(bytes)} of ${size(file.size)}`);
    draw(bytes);
  };
  try {
    signal.throwIfAborted();
    if (job.error) throw job.error;
    await (file ? computer.upload(path, file, onProgress, signal) : computer.call("mkdir", { path }, signal));
    say(job, "good", "arrived");
  } catch (error) {
    failed.add(job);
    say(job, "bad", signal.aborted ? "stopped" : error.message);
  }
}

async function work() {
  for (; next < jobs.length; next += 1) {
    sending = jobs[next].life;
    draw();
    await send(jobs[next], sending.signal);
  }
  sending = null;
  draw();
  if (!tray.isConnected) return clear();
  for (const name of new Set(jobs.map((job) => job.computer.name))) {
    uploads.dispatchEvent(new CustomEvent("arrived", { detail: name }));
  }
}

function stopAll() {
  for (const job of jobs.slice(next)) job.life.abort();
}

function retryFailed() {
  const again = [...failed];
  clear();
  enqueue(again);
}

function clear() {
  [jobs, next] = [[], 0];
  failed.clear();
  fill(list);
  tray.remove();
}

/** Each has a `computer`, a `path`, and a `file` unless it is an empty folder or could not be read (`error`). */
export function enqueue(wanted) {
  for (const it of wanted) {
    const state = el("small", { "data-tone": "plain" }, "waiting");
    const name = el("span.cut", { title: `${it.computer.name}:${it.path}` }, shortPath(it.path));
    jobs.push({ ...it, state, node: list.appendChild(el("li", {}, name, state)), life: new AbortController() });
  }
  if (!tray.isConnected) document.getElementById("toasts").before(tray);
  if (sending) draw();
  else work();
}

// What one token began is neither sent with the next, nor left on the sign-in page.
session.addEventListener("change", () => {
  stopAll();
  if (sending) tray.remove();
  else clear();
});
addEventListener("beforeunload", (event) => sending && event.preventDefault());
