// All that differs between two steps.

import { button, complain, failure, input, loading } from "../../controls.js";
import { el, fill } from "../../dom.js";
import { icon } from "../../icons.js";
import { amended, remember } from "../../routes.js";
import { changesView } from "../changes.js";

/** The query has `step`, where -1 is the newest, and perhaps `since` and `ignored`. */
export function comparison({ computer, query, signal }) {
  const node = el("div.comparison", {}, loading());

  async function load() {
    const { number: step } = await computer.call("steps.get", { step: Number(query.get("step")) }, signal);
    const [oldest] = (await computer.call("steps.list", { limit: 1 }, signal)).steps;
    const since = Number(query.get("since") ?? Math.max(oldest.number - 1, 0));
    const range = { since, step, ignored: query.has("ignored") };
    remember({ since, step });

    const number = (name, label) => input(name, label, { type: "number", min: 0, required: true, value: range[name] });
    const ignored = el("input", { type: "checkbox", name: "ignored", checked: range.ignored });
    const onsubmit = (event) => {
      event.preventDefault();
      location.hash = amended({ ignored: null, ...Object.fromEntries(new FormData(form)) });
    };
    const save = () => computer.saveAs(`${computer.name}-${since}-${step}.patch`, "steps.patch", range).catch(complain);
    const form = el(
      "form.toolbar",
      { onsubmit },
      el("a.button.small", { href: amended({ since: null, step: null, ignored: null }) }, icon("back"), "Timeline"),
      el("h2", {}, "Changes"),
      ["after step", number("since", "After step"), "up to", number("step", "Up to step")],
      el("label.spread", {}, ignored, "Ignored files too"),
      el("button.button.small", {}, "Show"),
      button("Patch", "download", save, ".small.last"),
    );
    fill(node, form, changesView(computer, range, signal));
  }

  load().catch((error) => signal.aborted || fill(node, failure("Could not compare these steps", error)));
  return node;
}
