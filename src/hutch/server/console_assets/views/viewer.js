// One file: the start of its text, or its picture.

import { bytesOf } from "../api.js";
import { button, failure, loading, notice } from "../controls.js";
import { el, fill, save } from "../dom.js";
import { moment, size, visible } from "../format.js";

/** No SVG: opened on its own, it would be a document of the console's origin. It is shown as text. */
const PICTURES = new Map(Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp" }));
const MAX_PICTURE_BYTES = 16 * 2 ** 20;

async function picture(computer, path, type, signal) {
  const bytes = await computer.download("files.download", { path }, signal);
  const src = URL.createObjectURL(new Blob([bytes], { type: `image/${type}` }));
  const image = el("img", { src, alt: visible(path) });
  try {
    await image.decode();
    return el("div.picture", {}, image);
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(src);
  }
}

async function text(computer, path, signal) {
  const { content, truncated } = await computer.call("files.readBytes", { path }, signal);
  const bytes = bytesOf(content);
  if (!bytes.length) return notice("file", "This file is empty", "It has no bytes.");
  if (bytes.includes(0)) return notice("file", "This is not text", "Download it to open it.");
  const lines = new TextDecoder()
    .decode(bytes, { stream: truncated })
    .replace(/\r?\n$/, "")
    .split(/\r?\n/);
  const numbers = el("pre.numbers", { "aria-hidden": "true" }, lines.map((_, at) => at + 1).join("\n"));
  const attributes = { tabindex: 0, role: "group", "aria-label": "Content" };
  return [
    el("div.source", attributes, numbers, el("pre", {}, visible(lines.join("\n")))),
    truncated && el("p.viewer-note", {}, `This is the first ${size(bytes.length)}. Download the file for the rest.`),
  ];
}

export function viewer(computer, path, signal) {
  const name = path.split("/").at(-1);
  const facts = el("small");
  const body = el("div.viewer-body", {}, loading());

  async function load() {
    const info = await computer.call("files.stat", { path, followSymlinks: true }, signal);
    facts.textContent = `${size(info.size)} · ${info.mode.toString(8)} · ${moment(info.modifiedAt)}`;
    const type = info.size <= MAX_PICTURE_BYTES && PICTURES.get(name.split(".").at(-1).toLowerCase());
    fill(body, (type && (await picture(computer, path, type, signal))) || (await text(computer, path, signal)));
  }

  load().catch((error) => signal.aborted || fill(body, failure("Could not read this file", error)));
  const download = async () => save(await computer.download("files.download", { path }), name);
  const title = el("h2.cut", {}, visible(name));
  return [el("div.bar", {}, title, facts, button("Download", "download", download, ".small")), body];
}
