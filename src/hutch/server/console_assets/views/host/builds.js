// The builds and pulls that this tab has begun. The host ends one whose caller has left, so they outlive the view.

import { ApiError, UNREACHABLE, events } from "../../api.js";
import { button, input, textarea, toast } from "../../controls.js";
import { ask, field } from "../../dialogs.js";
import { el } from "../../dom.js";
import { size, visible } from "../../format.js";
import { poll } from "../../lifetime.js";
import { Output } from "../../output.js";
import { rows } from "../../rows.js";
import { session } from "../../session.js";
import { entry } from "../entry.js";
import { pairs, words } from "../plan-form.js";

/** Each holds one of a browser's six connections. */
const MOST_RUNNING = 2;
const DRAFT = "hutch.draft build";
const changes = new EventTarget();
let jobs = [];

const running = () => jobs.filter((job) => job.endedAt === null);

addEventListener("beforeunload", (event) => running().length && event.preventDefault());
session.addEventListener("change", () => jobs.splice(0).forEach((job) => job.life.abort()));

/** `show(event, job)` tells of each event. `again` opens the dialog that led here. */
function begin(command, operation, asked, show, again) {
  if (running().length >= MOST_RUNNING) {
    throw new ApiError({ code: "busy", message: "Two are under way in this tab. Wait for one, or cancel it." });
  }
  const life = new AbortController();
  const output = new Output("Progress", life.signal);
  const job = {
    command,
    again,
    life,
    output,
    startedAt: Date.now(),
    endedAt: null,
    outcome: ["spinner", "busy", "running"],
  };

  async function follow() {
    for await (const event of events(operation, asked, life.signal)) {
      if (event.image) return event.image;
      await show(event, job);
    }
    throw new ApiError({ code: UNREACHABLE, message: "The host stopped answering before the end." });
  }

  async function run() {
    try {
      await output.remark(`Stored as ${(await follow()).digest}`);
      job.outcome = ["check", "good", "done"];
    } catch (error) {
      const isCancelled = life.signal.aborted;
      await output.write(`\n${error.message}\n`, "stderr");
      job.outcome = isCancelled ? ["stop", "plain", "cancelled"] : ["cross", "bad", "failed"];
      if (!isCancelled && !output.node.isConnected) toast(`${visible(command)} failed. See Images.`, "alert");
    }
    job.endedAt = Date.now();
    output.close();
    changes.dispatchEvent(new Event("change"));
  }

  jobs.unshift(job);
  changes.dispatchEvent(new Event("change"));
  run();
}

async function showBuilding({ kind, text = "", cached }, { output }) {
  if (kind === "step") await output.write(`\x1b[1m${text}\x1b[22m${cached ? " (cached)" : ""}\n`);
  if (kind === "output") await output.write(text);
  if (kind === "warning") await output.write(`${text}\n`, "stderr");
}

const showPulling = ({ stage, downloadedBytes }, { output }) =>
  output.write(`\r\x1b[2K${stage}: ${size(downloadedBytes)}`);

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
  ask({ title: "Build an image", text, fields, verb: "Build" }, (typed) => {
    const [name, buildArgs] = [typed.name.trim() || null, pairs(typed, "buildArgs")];
    const asked = { name, dockerfile: typed.dockerfile, buildArgs, allow: words(typed.allow) };
    begin(`Build ${name ?? "an unnamed image"}`, "images.build", asked, showBuilding, () => askToBuild(typed));
  });
}

function askToPullAgain(value) {
  const fields = [field("Image", input("reference", null, { required: true, placeholder: "python:3.12", value }))];
  ask({ title: "Pull an image", text: "The host fetches it from its registry.", fields, verb: "Pull" }, (typed) => {
    const reference = typed.reference.trim();
    begin(`Pull ${reference}`, "images.pull", { reference }, showPulling, () => askToPullAgain(reference));
  });
}

export const askToPull = () => askToPullAgain("");

export function buildList(onChange, signal) {
  const list = el("ol.entries.card", { "data-list": true, "aria-label": "Builds and pulls", hidden: true });

  function row(job) {
    const cancel = button("Cancel", "stop", () => job.life.abort(), ".small");
    const again = button("Edit and try again", "pencil", job.again, ".small");
    const dismiss = button("Dismiss", null, () => ((jobs = jobs.filter((it) => it !== job)), draw()), ".small");
    const describe = () => {
      cancel.hidden = job.endedAt !== null;
      again.hidden = dismiss.hidden = !cancel.hidden;
      return job.outcome;
    };
    const output = () => {
      requestAnimationFrame(() => job.output.node.scrollTo(0, job.output.node.scrollHeight));
      return el("div.steady", {}, job.output.node);
    };
    const actions = el("div.actions", {}, again, dismiss, cancel);
    return entry(job, { unfolded: job === jobs[0], facts: [], actions, output, describe, signal });
  }

  const show = rows(list, (job) => job, row);
  const draw = poll(signal, 1000, () => {
    list.hidden = !jobs.length;
    show([...jobs]);
  });
  changes.addEventListener("change", () => (draw(), onChange()), { signal });
  return list;
}
