// A Computer's labels, and the dialog that changes them.

import { badge, textarea } from "../controls.js";
import { ask, field } from "../dialogs.js";
import { visible } from "../format.js";
import { pairs } from "./plan-form.js";

export const labelTexts = (labels) => Object.entries(labels).map((pair) => pair.join("="));

export const labelBadges = (labels) => labelTexts(labels).map((text) => badge(visible(text), "label"));

/** Whether `pairs` would read it back as it is. */
const fitsALine = ([key, value]) => !/^\s|=/.test(key) && !/[\r\n]/.test(key + value);

/** Only what the user changed is changed, so what others have set meanwhile stays. */
export function askForLabels(computer, labels, done) {
  const shown = Object.fromEntries(Object.entries(labels).filter(fitsALine));
  const typed = textarea("labels", null, { placeholder: "task=fix-login" }, labelTexts(shown).join("\n"));
  const hint = labelTexts(shown).length < labelTexts(labels).length && "Those that no line can hold stay as they are.";
  const text = "Labels are your own, to find Computers by. Write one on each line.";
  const fields = [field("Labels", typed, hint)];
  ask({ title: `Labels of ${computer.name}`, text, fields, verb: "Save" }, async (values) => {
    const wanted = pairs(values, "labels");
    const now = Object.entries((await computer.same()).labels);
    const kept = now.filter(([key]) => Object.hasOwn(wanted, key) || !Object.hasOwn(shown, key));
    const changed = Object.entries(wanted).filter(([key, value]) => shown[key] !== value);
    await computer.call("labels.set", { labels: Object.fromEntries([...kept, ...changed]) });
    done();
  });
}
