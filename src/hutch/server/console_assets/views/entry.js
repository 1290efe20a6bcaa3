// One command or process in a list: a line that unfolds to show its output.

import { badge, liveBadge } from "../controls.js";
import { el, fill, redraw, write } from "../dom.js";
import { duration, moment, oneLine, visible } from "../format.js";
import { icon } from "../icons.js";
import { lives } from "../lifetime.js";

export const exited = (code) => (code ? ["cross", "bad", `exit ${code}`] : ["check", "good", "exit 0"]);

/**
 * A row for `rows`. `output(signal)` is called at each unfolding. `describe(record)` is called at each poll, and gives
 * an icon, a tone and a few words. The tone `busy` means that it still runs. `onToggle(isOpen)` hears of the user's.
 */
export function entry(record, { unfolded, tag, facts, actions, output, describe, onToggle, signal }) {
  const nextReading = lives(signal);
  const text = visible(record.command);
  const [mark, result, took, body] = [el("span.mark"), el("span.outcome"), el("span.took"), el("div")];
  const title = el("code.cut", {}, oneLine(text.slice(0, 400)));
  const started = el("span.started", {}, moment(record.startedAt));
  const onclick = () => onToggle?.(!details.open);
  const summary = el(
    "summary",
    { "data-stop": true, onclick },
    mark,
    title,
    tag,
    result,
    took,
    started,
    icon("chevron"),
  );
  const where = el("span.cut", {}, facts.filter(Boolean).join(" · "));

  function ontoggle() {
    const reading = nextReading();
    if (!details.open) return fill(body);
    const isCut = text.includes("\n") || title.scrollWidth > title.clientWidth;
    const whole = isCut && el("pre.whole-command", { tabindex: 0 }, text);
    fill(body, whole, output(reading), el("footer", {}, where, actions));
  }

  function update(now) {
    const [picture, tone, words] = describe(now);
    const end = tone === "busy" ? Date.now() : now.endedAt;
    mark.dataset.tone = tone;
    redraw(mark, picture, () => icon(picture));
    redraw(result, words, () => (tone === "busy" ? liveBadge : badge)(words, tone));
    write(took, end === null ? "" : duration(end - now.startedAt));
  }

  const details = el("details.entry", { open: unfolded, ontoggle }, summary, body);
  return { node: el("li", {}, details), update, remove: nextReading };
}
