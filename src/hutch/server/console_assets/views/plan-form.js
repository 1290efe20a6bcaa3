// The fields of a plan, and the plan that their values spell.

import { ApiError, request } from "../api.js";
import { input, textarea } from "../controls.js";
import { field } from "../dialogs.js";
import { el } from "../dom.js";

export const words = (text) => text.split(/[\s,]+/).filter(Boolean);
const lines = (text) => text.split(/\r?\n/).filter((line) => line.trim());
const refusal = (name, message) => Object.assign(new ApiError({ code: "invalid_request", message }), { field: name });

/** `KEY=VALUE` on each line of the field `name`. */
export function pairs(values, name) {
  const found = lines(values[name]).map((line) => /^([^=]*)=?(.*)$/s.exec(line.trimStart()).slice(1));
  const twice = found.find(([key], at) => found.findIndex(([other]) => other === key) < at);
  if (twice) throw refusal(name, `${twice[0]} is there twice.`);
  return Object.fromEntries(found);
}

function mount(line) {
  const [, from, target, readOnly] = /^(.+?):(\/.*?)(:ro)?$/.exec(line.trim()) ?? [];
  if (!from) throw refusal("mounts", `Write ${line.trim()} as /folder:/target or volume:/target.`);
  return { target, [from.startsWith("/") ? "source" : "volume"]: from, readOnly: Boolean(readOnly) };
}

function imageField() {
  const image = el("select", { name: "image" }, el("option", { value: "host" }, "host (this machine's /usr)"));
  const offer = ({ images }) => {
    const names = images.flatMap((it) => (it.names.length ? it.names : it.digest));
    image.append(...names.map((name) => el("option", { value: name }, name)));
  };
  request("POST", "images.list", {}).then(offer, (error) => image.after(el("small", {}, error.message)));
  return field("Image", image);
}

const text = (label, name, placeholder, hint) => field(label, input(name, null, { placeholder }), hint);
const list = (label, name, placeholder, hint) => field(label, textarea(name, null, { placeholder }), hint);
const number = (label, name, min, max, step = 1) =>
  field(label, input(name, null, { type: "number", min, max, step, placeholder: "Default" }));
export const tick = (label, name, checked = false) =>
  el("label.field.tick", {}, el("input", { type: "checkbox", name, checked }), el("span", {}, label));

/** A limited token is refused a plan with limits, a network, backends, mounts or secrets. */
export function planFields(isUnlimited) {
  const more = [
    list("Variables", "env", "NAME=value", "One on each line."),
    list("Variables that extend the image's", "extendEnv", "PATH=/opt/bin:$PATH"),
    el("div.pair", {}, text("User", "user", "root"), number("Idle seconds before sleep", "idleSeconds", 1, 2 ** 31)),
    tick("That user may sudo", "sudo"),
    tick("Refuse to run where users can only be faked", "realUsers"),
    text("Start from a snapshot", "snapshot", "Its name or id"),
    text("Folders that steps cover beside /workspace", "paths", "/etc, /opt"),
    el("div.pair", {}, number("Steps to keep", "keep", 1, 10 ** 6), number("MiB of steps", "keepMiB", 1, 2 ** 24)),
    isUnlimited && number("Most processes", "processes", 8, 2 ** 22),
    isUnlimited && text("Backends", "backends", "container", "The first holds the files. A VM is vm-NAME."),
    isUnlimited && list("Mounts", "mounts", "/folder:/target:ro", "A folder of the host, or a volume, on each line."),
    isUnlimited && text("Secrets", "secrets", "NAME, VARIABLE=NAME"),
  ];
  const limits = [number("Memory in MiB", "memoryMiB", 32, 2 ** 24), number("CPUs", "cpus", 0.01, 4096, "any")];
  return [
    imageField(),
    isUnlimited && el("div.pair", {}, limits),
    isUnlimited && text("Hosts that it may reach", "allow", "example.com, *.example.com", "None means no network."),
    list("Labels", "labels", "task=fix-login"),
    tick("Record steps, to see and undo what each one changes", "steps", true),
    el("details.more", {}, el("summary", {}, "More"), el("div", {}, more)),
  ];
}

/** What is left empty is left out, and so gets the host's default. */
export function planOf(values) {
  const amount = (name) => Number(values[name]) || undefined;
  const some = (name, split = words) => (values[name]?.trim() ? split(values[name]) : undefined);
  const steps = { paths: some("paths"), keep: amount("keep"), keepMiB: amount("keepMiB") };
  const hasOptions = Object.values(steps).some(Boolean);
  if (hasOptions && !values.steps) throw refusal("steps", "Tick this, or empty the settings for steps under More.");
  return {
    image: values.image,
    snapshot: values.snapshot.trim() || undefined,
    backends: some("backends"),
    limits: { memoryMiB: amount("memoryMiB"), cpus: amount("cpus"), processes: amount("processes") },
    network: { allow: some("allow") },
    labels: pairs(values, "labels"),
    env: pairs(values, "env"),
    extendEnv: pairs(values, "extendEnv"),
    idleSeconds: amount("idleSeconds"),
    user: values.user.trim() || undefined,
    sudo: Boolean(values.sudo),
    realUsers: Boolean(values.realUsers),
    mounts: some("mounts", lines)?.map(mount),
    secrets: some("secrets"),
    steps: hasOptions ? steps : Boolean(values.steps),
  };
}
