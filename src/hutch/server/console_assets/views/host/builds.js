// The host's builds and pulls, whoever began them, and the dialogs that begin one.

import { ApiError, UNREACHABLE, events, request } from "../../api.js";
import { button, input, textarea, toast } from "../../controls.js";
import { ask, field } from "../../dialogs.js";
import { el, write } from "../../dom.js";
import { count, size, visible } from "../../format.js";
import { poll } from "../../lifetime.js";
import { Output } from "../../output.js";
import { isPointedAt, rows } from "../../rows.js";
import { session } from "../../session.js";
import { entry } from "../entry.js";
import { pairs, words } from "../plan-form.js";

/** Each holds one of a browser's six connections. */
const MOST_RUNNING = 2;
/** How many of those that have ended are shown unasked. */
const FEW = 3;
const DRAFT = "hutch.draft build";
const OUTCOMES = {
  running: ["spinner", "busy", "running"],
  succeeded: ["check", "good", "done"],
  failed: ["cross", "bad", "failed"],
  cancelled: ["stop", "plain", "cancelled"],
};

/** This tab's own, by id. The host ends one whose caller has left, so their requests outlive the view. */
const own = new Map();
const changes = new EventTarget();

const running = () => [...own.values()].filter(({ life }) => !life.signal.aborted);

addEventListener("beforeunload", (event) => running().length && event.preventDefault());
session.addEventListener("change", () => {
  for (const { life } of running()) life.abort();
  own.clear();
});

/** Settles once the host has begun it, so that a refusal shows in the dialog. `again` opens that dialog anew. */
async function begin(operation, asked, id, again) {
  if (running().length >= MOST_RUNNING) {
    throw new ApiError({ code: "busy", message: "Two are under way in this tab. Wait for one, or cancel it." });
  }
  const life = new AbortController();
  const stream = events(operation, asked, life.signal, id);
  const first = await stream.next();

  async function hold() {
    for await (const { image } of stream) if (image) return;
    throw new ApiError({ code: UNREACHABLE, message: "The host stopped answering before the end." });
  }

  const tell = () => changes.dispatchEvent(new Event("change"));
  const onError = ({ message }) => life.signal.aborted || toast(visible(message.split("\n")[0]), "alert");
  if (first.done) return hold();
  own.set(id, { life, again });
  tell();
  hold()
    .catch(onError)
    .finally(() => (life.abort(), tell()));
}

/** What is typed is kept, also once it is built: the Dockerfile is nowhere else. */
export function askToBuild(values = JSON.parse(sessionStorage.getItem(DRAFT)) ?? { allow: "*" }) {
  const oninput = ({ target }) =>
    sessionStorage.setItem(DRAFT, JSON.stringify(Object.fromEntries(new FormData(target.form))));
  const line = (name, placeholder) => input(name, null, { placeholder, value: values[name], oninput });
  const lines = (name, attributes) => textarea(name, null, { ...attributes, oninput }, values[name]);
  const fields = [
    field("Name", line("name", "team/tool:1"), "An image that has this name now loses it."),
    field(
      "Dockerfile",
      lines("dockerfile", { class: "dockerfile mono", required: true, placeholder: "FROM python:3.12" }),
    ),
    field("Build arguments", lines("buildArgs", { placeholder: "NAME=value" })),
    field("Hosts that RUN may reach", line("allow"), "* is every public host. None means no network."),
  ];
  const text = "There is no folder to COPY from. To build one, run hutch image build.";
  ask({ title: "Build an image", text, fields, verb: "Build" }, (typed, id) => {
    const [name, buildArgs] = [typed.name.trim() || null, pairs(typed, "buildArgs")];
    const asked = { name, dockerfile: typed.dockerfile, buildArgs, allow: words(typed.allow) };
    return begin("images.build", asked, id, () => askToBuild(typed));
  });
}

export function askToPull(value = "") {
  const fields = [field("Image", input("reference", null, { required: true, placeholder: "python:3.12", value }))];
  ask({ title: "Pull an image", text: "The host fetches it from its registry.", fields, verb: "Pull" }, (typed, id) => {
    const reference = typed.reference.trim();
    return begin("images.pull", { reference }, id, () => askToPull(reference));
  });
}

function progress(id, signal) {
  const shown = new Output("Progress", signal);
  let offset = 0;

  async function step() {
    const { build, error, ...log } = await request("POST", "images.build.log", { id, offset }, signal);
    if (log.offset > offset) await shown.remark("[earlier output is not shown]");
    offset = log.offset + log.events.length;
    for (const { kind, text = "", cached } of log.events) {
      if (kind === "step") await shown.write(`\x1b[1m${visible(text)}\x1b[22m${cached ? " (cached)" : ""}\n`);
      if (kind === "output") await shown.write(text);
      if (kind === "warning") await shown.write(`${text}\n`, "stderr");
    }
    if (build.status === "running") return true;
    if (build.digest) await shown.remark(`Stored as ${build.digest}`);
    if (error) await shown.write(`\n${error}\n`, "stderr");
    shown.close();
    return false;
  }

  poll(signal, 700, step);
  return el("div.steady", {}, shown.node);
}

const keyOf = ({ id, startedAt }) => `${id} ${startedAt}`;

function row(build, unfolded, signal) {
  const { id, kind, name } = build;
  const cancel = button("Cancel", "stop", () => own.get(id).life.abort(), ".small");
  const again = button("Edit and try again", "pencil", () => own.get(id).again(), ".small");
  const tag = el("small.dim");
  const describe = ({ status, downloadedBytes }) => {
    cancel.hidden = !own.has(id) || status !== "running";
    again.hidden = !own.has(id) || status === "running";
    write(tag, downloadedBytes ? size(downloadedBytes) : "");
    return OUTCOMES[status];
  };
  const command = `${kind === "pull" ? "Pull" : "Build"} ${name ?? "an unnamed image"}`;
  const [actions, output] = [el("div.actions", {}, again, cancel), (life) => progress(id, life)];
  return entry({ ...build, command }, { unfolded, tag, facts: [], actions, output, describe, signal });
}

/** `onEnd` is called when one has ended. No row comes or goes while that would move `below()` under the pointer. */
export function buildList(onEnd, below, signal) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Builds and pulls" });
  const older = button("", null, () => ((most = Infinity), reload()), ".small");
  const node = el("div", { hidden: true }, list, el("div.pager", {}, older));
  let [most, shown, lastEnd] = [FEW, [], null];
  const isUnfolded = (build) => build === shown[0] && (build.status === "running" || own.has(build.id));
  const make = (build) => row(build, isUnfolded(build), signal);
  const show = rows(list, keyOf, make);

  async function step() {
    const builds = (await request("POST", "images.builds", {}, signal)).builds.reverse();
    const ended = builds.filter(({ endedAt }) => endedAt !== null).sort((one, other) => other.endedAt - one.endedAt);
    const hidden = ended.slice(most);
    const wanted = builds.filter((build) => !hidden.includes(build));
    if (lastEnd !== (lastEnd = ended[0]?.endedAt ?? null)) onEnd();
    const isHeld = isPointedAt(below()) && wanted.map(keyOf).join() !== shown.map(keyOf).join();
    if (node.toggleAttribute("data-held", isHeld)) {
      return show(shown.map((old) => builds.find((build) => keyOf(build) === keyOf(old)) ?? old));
    }
    [node.hidden, older.parentNode.hidden] = [!builds.length, !hidden.length];
    write(older, `Show ${count(hidden.length, "older one")}`);
    show((shown = wanted));
  }

  const reload = poll(signal, 1000, step);
  changes.addEventListener("change", reload, { signal });
  return node;
}
