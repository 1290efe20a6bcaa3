// A folder of the Computer, beside the file that is picked. Nothing here is polled: reading keeps a Computer awake.

import { button, complain, failure, iconButton, loading, notice, toast, working } from "../controls.js";
import { ask } from "../dialogs.js";
import { el, fill, save } from "../dom.js";
import { count, moment, size, visible } from "../format.js";
import { icon } from "../icons.js";
import { lives, poll } from "../lifetime.js";
import { address, go } from "../routes.js";
import { viewer } from "./viewer.js";

const ICONS = { directory: "folder", file: "file", symlink: "link" };

export function filesTab(context) {
  const { computer, refresh, signal } = context;
  const node = el("div.region.grows", {}, loading());
  const wake = async () => {
    await computer.call("wake");
    refresh();
    check();
  };
  const advice = "Its files are kept. Wake it to browse them.";
  const asleep = notice(
    "moon",
    `${computer.name} is asleep`,
    advice,
    button("Wake and browse", "play", wake, ".primary"),
  );

  async function step() {
    const isAwake = (await computer.get(signal)).state === "awake";
    if (!asleep.isConnected || isAwake) fill(node, isAwake ? browser(context) : asleep);
    return !isAwake;
  }

  const check = poll(signal, 2000, step, (error) => fill(node, failure("Could not load the files", error)));
  return node;
}

function browser({ computer, query, signal, hadFocus }) {
  const parts = (query.get("path") ?? "/workspace").split("/").filter(Boolean);
  const pathOf = (names) => `/${names.join("/")}`;
  const linkTo = (names) => address(computer.name, "files", { path: pathOf(names) });
  const folder = pathOf(parts);
  const [nextListing, nextFile] = [lives(signal), lives(signal)];
  const listing = el("div.listing", { "data-list": true }, loading());
  const shown = el(
    "div.viewer",
    {},
    notice("file", "No file is open", "Pick one to read it, or drop files here to upload them."),
  );

  async function open(name, type, control) {
    const path = pathOf([...parts, name]);
    if (type === "symlink") {
      const target = await computer.call("files.stat", { path, followSymlinks: true }, signal);
      if (target.type === "directory") return go(computer.name, "files", { path });
    }
    for (const other of listing.querySelectorAll("[aria-current]")) other.ariaCurrent = null;
    control.ariaCurrent = "true";
    fill(shown, viewer(computer, path, nextFile()));
  }

  function row({ name, type, size: bytes, modifiedAt }) {
    const cells = [
      icon(ICONS[type]),
      el("span.cut", {}, visible(name)),
      el("small", {}, type === "file" && size(bytes)),
    ];
    const common = { "data-stop": true, title: `${visible(name)}\nChanged ${moment(modifiedAt)}` };
    if (type === "directory") return el("a", { ...common, href: linkTo([...parts, name]) }, cells);
    const control = el("button", { ...common, onclick: () => open(name, type, control).catch(complain) }, cells);
    return control;
  }

  async function load(entries = [], offset = 0) {
    const life = nextListing();
    try {
      const page = await computer.call("files.list", { path: folder, limit: 256, offset }, life);
      const all = [...entries, ...page.entries];
      const sorted = all.toSorted((one, other) => (other.type === "directory") - (one.type === "directory"));
      const up = el("a", { href: linkTo(parts.slice(0, -1)), "data-stop": true, "aria-label": "Up one folder" });
      fill(up, icon("back"), "..");
      const more = page.nextOffset !== null && button("Show more", null, () => load(all, page.nextOffset));
      const none = !all.length && el("p.side-note", {}, "This folder is empty.");
      fill(listing, parts.length > 0 && up, sorted.map(row), more, none);
      if (hadFocus && document.activeElement === document.body) listing.querySelector("[data-stop]")?.focus();
    } catch (error) {
      if (!life.aborted) fill(listing, failure("Could not list this folder", error));
    }
  }

  async function send(files) {
    try {
      for (const file of files) await computer.upload(pathOf([...parts, file.name]), file);
      toast(`Uploaded ${count(files.length, "file")} to ${visible(folder)}.`);
    } finally {
      await load();
    }
  }

  async function upload(files) {
    const taken = [];
    for (const { name } of files) {
      const found = await computer.call("files.stat", { path: pathOf([...parts, name]) }).catch((error) => {
        if (error.code !== "file_not_found") throw error;
      });
      if (found) taken.push(name);
    }
    if (!taken.length) return send(files);
    const text = `${visible(folder)} already holds ${visible(taken.join(", "))}.`;
    ask({ title: `Replace ${count(taken.length, "file")}?`, text, verb: "Replace", danger: true }, () => send(files));
  }

  function onchange() {
    const files = [...picker.files];
    picker.value = "";
    if (files.length) working(uploader, () => upload(files));
  }

  function ondrop(event) {
    event.preventDefault();
    const { items, files } = event.dataTransfer;
    if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
      toast("Drop files only. To copy a folder, use `hutch cp`.", "alert");
    } else if (files.length) working(uploader, () => upload([...files]));
  }

  async function downloadFolder() {
    save(await computer.download("files.download", { path: folder, archive: true }), `${parts.at(-1)}.tar`);
  }

  const picker = el("input", { type: "file", multiple: true, hidden: true, onchange });
  const uploader = button("Upload", "upload", () => picker.click(), ".small");
  const crumbs = ["/", ...parts].map((name, at) => [
    at > 0 && icon("chevron"),
    el("a", { href: linkTo(parts.slice(0, at)) }, visible(name)),
  ]);
  const bar = el(
    "div.bar",
    {},
    el("nav.crumbs", { "aria-label": "Folder" }, crumbs.flat()),
    iconButton("Refresh", "refresh", () => load()),
    parts.length > 0 && button("Download folder", "download", downloadFolder, ".small"),
    uploader,
    picker,
  );
  load();
  const ondragover = (event) => event.preventDefault();
  return el("div.card.files", { ondrop, ondragover }, bar, listing, shown);
}
