// From what was picked or dropped to uploads, asking before anything is replaced.

import { toast } from "../../controls.js";
import { ask } from "../../dialogs.js";
import { el } from "../../dom.js";
import { count, visible } from "../../format.js";
import { enqueue } from "./uploads.js";

const LISTED = 8;

/** Each thing chosen has a `name`, which may have slashes, and what `enqueue` takes. */
export const picked = (files) => [...files].map((file) => ({ name: file.webkitRelativePath || file.name, file }));

async function walk(entry) {
  const name = entry.fullPath.slice(1);
  try {
    if (entry.isFile) return [{ name, file: await new Promise((...ends) => entry.file(...ends)) }];
    const [reader, found] = [entry.createReader(), []];
    for (let batch; (batch = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
      found.push(await Promise.all(batch.map(walk)));
    }
    return found.length ? found.flat(2) : [{ name }];
  } catch (error) {
    return [{ name, error }];
  }
}

/** Call it within the event, after which the browser no longer gives the items. */
export async function dropped({ items }) {
  const files = [...items].filter((item) => item.kind === "file");
  const read = (item) => (item.webkitGetAsEntry() ? walk(item.webkitGetAsEntry()) : picked([item.getAsFile()]));
  return (await Promise.all(files.map(read))).flat();
}

/** In words, each file that would be written over. Nothing is looked for in a folder that is not there. */
async function inTheWay(computer, folder, chosen) {
  const known = new Map();
  async function stat(name) {
    const parent = name.slice(0, Math.max(name.lastIndexOf("/"), 0));
    const look = async () =>
      (!parent || (await stat(parent))) && computer.call("files.stat", { path: `${folder}/${name}` });
    const absent = (error) =>
      ["file_not_found", "invalid_request"].includes(error.code) ? null : Promise.reject(error);
    if (!known.has(name)) known.set(name, await look().catch(absent));
    return known.get(name);
  }
  const taken = [];
  for (const { name, file } of chosen) {
    const found = file && (await stat(name));
    if (found?.type === "symlink") taken.push(`${name} is a link, so its target ${found.target} is what is replaced`);
    else if (found && found.type !== "directory") taken.push(name);
  }
  return taken;
}

export async function upload(computer, path, chosen) {
  const folder = path.replace(/\/$/, "");
  if (!chosen.length) return toast("There was no file in that, so nothing was uploaded.", "alert");
  const send = () => enqueue(chosen.map((it) => ({ ...it, computer, path: `${folder}/${it.name}` })));
  const taken = await inTheWay(computer, folder, chosen);
  if (!taken.length) return send();
  const lines = [...taken.slice(0, LISTED), ...(taken.length > LISTED ? [`and ${taken.length - LISTED} more`] : [])];
  const fields = [
    el(
      "ul.effects",
      {},
      lines.map((line) => el("li", {}, visible(line))),
    ),
  ];
  const text = `${visible(path)} of ${computer.name} already holds:`;
  ask({ title: `Replace ${count(taken.length, "file")}?`, text, fields, verb: "Replace", danger: true }, send);
}
