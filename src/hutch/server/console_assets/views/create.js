// The dialogs that make a Computer.

import { ApiError, Computer, request } from "../api.js";
import { NAME, input } from "../controls.js";
import { ask, field } from "../dialogs.js";
import { el } from "../dom.js";
import { go } from "../routes.js";

const nameField = (value) => field("Name", input("name", null, { ...NAME, required: true, value }), NAME.title);

/** The API opens a Computer that already has the name and the plan. Here that would pass for a fresh one. */
async function create(name, plan) {
  const computer = new Computer(name);
  const taken = await computer.get().catch((error) => {
    if (error.code !== "computer_not_found") throw error;
  });
  if (taken) throw new ApiError({ code: "conflict", message: `${name} exists already. Choose another name.` });
  await computer.create(plan);
  go(name);
}

export function askForComputer() {
  const image = el("select", { name: "image" }, el("option", { value: "host" }, "host (this machine's /usr)"));
  const offer = ({ images }) => {
    const names = images.flatMap((it) => (it.names.length ? it.names : it.digest));
    image.append(...names.map((name) => el("option", { value: name }, name)));
  };
  request("POST", "images.list", {}).then(offer, (error) => image.after(el("small", {}, error.message)));
  const limit = (name, min, step) => input(name, null, { type: "number", min, step, placeholder: "Default" });
  const hosts = input("allow", null, { placeholder: "example.com, *.example.com" });
  const fields = [
    nameField(),
    field("Image", image),
    el("div.pair", {}, field("Memory in MiB", limit("memoryMiB", 32, 1)), field("CPUs", limit("cpus", 0.01, "any"))),
    field("Hosts that it may reach", hosts, "Leave this empty for no network."),
  ];
  const text = "Its files last, and it sleeps when it is not in use.";
  ask({ title: "New Computer", text, fields, verb: "Create" }, ({ name, image, allow, memoryMiB, cpus }) =>
    create(name, {
      image,
      limits: { memoryMiB: Number(memoryMiB) || null, cpus: Number(cpus) || null },
      network: { allow: allow.split(/[\s,]+/).filter(Boolean) },
    }),
  );
}

export function askForFork(snapshot, { name, plan }) {
  const text = `A new Computer with the plan and the allow list of ${name}, and the files of this snapshot.`;
  const fields = [nameField(`${name.slice(0, 58)}-fork`)];
  ask({ title: "Fork", text, fields, verb: "Fork" }, async (given) => {
    const { allow, rules } = await new Computer(name).call("network.get"); // The plan's list may have been cut since.
    await create(given.name, { ...plan, network: { allow }, image: undefined, service: undefined, snapshot: snapshot.id });
    if (Object.keys(rules).length) await new Computer(given.name).call("network.set_rules", { copyFrom: name });
  });
}
