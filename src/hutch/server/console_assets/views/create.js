// The dialogs that make a Computer.

import { allowedNames, may } from "../access.js";
import { ApiError, Computer, isUnanswered } from "../api.js";
import { NAME, input } from "../controls.js";
import { ask, field } from "../dialogs.js";
import { go } from "../routes.js";
import { planFields, planOf } from "./plan-form.js";

function nameField(value) {
  const hint = allowedNames() ? `This token is limited to: ${allowedNames().join(", ")}.` : NAME.title;
  return field("Name", input("name", null, { ...NAME, required: true, value }), hint);
}

/** The ids with which a creation has been sent. Its retry finds the name taken, by itself. */
const begun = new Set();

/** The API opens a Computer that already has the name and the plan. Here that would pass for a fresh one. */
async function checkFree(computer, id) {
  const taken = await computer.get().catch((error) => {
    if (error.code !== "computer_not_found") throw error;
  });
  const message = `${computer.name} exists already. Choose another name.`;
  if (taken && !begun.has(id)) throw Object.assign(new ApiError({ code: "conflict", message }), { field: "name" });
  begun.add(id);
}

export function askForComputer() {
  const text = "Its files last, and it sleeps when it is not in use.";
  const fields = [nameField(), ...planFields(may("unlimited"))];
  ask({ title: "New Computer", text, fields, verb: "Create" }, async (values, id) => {
    const [computer, plan] = [new Computer(values.name), planOf(values)];
    await checkFree(computer, id);
    await computer.create(plan);
    go(computer.name);
  });
}

/** `origin` names the image or the snapshot that `plan` starts from. */
export function askForComputerFrom(origin, plan) {
  const text = `It starts with the files of ${origin}. It records steps, and has the default limits and no network.`;
  ask({ title: "New Computer", text, fields: [nameField()], verb: "Create" }, async ({ name }, id) => {
    const computer = new Computer(name);
    await checkFree(computer, id);
    await computer.create({ ...plan, steps: true });
    go(name);
  });
}

/**
 * `origin` says whose files it gets. `snapshotOf(id)` gives the snapshot that has them, and `drop` gets its id
 * once that is not needed.
 */
export function askForFork({ name, plan, labels }, origin, snapshotOf, drop = null) {
  const text = `A new Computer with the plan and the allow list of ${name}, and the files of ${origin}.`;
  const fields = [nameField(`${name.slice(0, 58)}-fork`)];
  ask({ title: "Fork", text, fields, verb: "Fork" }, async (values, id) => {
    const fork = new Computer(values.name);
    await checkFree(fork, id);
    const { allow, rules } = await new Computer(name).call("network.get"); // The plan's may have been cut since.
    const snapshot = (await snapshotOf(id)).id;
    try {
      await fork.create({ ...plan, labels, network: { allow }, image: undefined, service: undefined, snapshot });
    } catch (error) {
      if (!isUnanswered(error)) await drop?.(snapshot); // Or the next try needs this very one.
      throw error;
    }
    if (Object.keys(rules).length) await fork.call("network.set_rules", { copyFrom: name });
    await drop?.(snapshot);
    go(fork.name);
  });
}
