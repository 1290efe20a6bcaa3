// One folder, whole: folders first, with a filter.

import { complain, failure, input, loading } from "../../controls.js";
import { el, fill, write } from "../../dom.js";
import { count, moment, size, visible } from "../../format.js";
import { icon } from "../../icons.js";
import { address, remember } from "../../routes.js";

const ICONS = { directory: "folder", file: "file", symlink: "link" };
const MOST_READ = 50_000;
/** Rows are made this many at a time, as the last comes into sight. */
const BATCH = 300;

export const parentOf = (path) => path.slice(0, path.lastIndexOf("/")) || "/";

export function listing(computer, folder, text, takesFocus, signal) {
  const pathOf = (name) => `${folder === "/" ? "" : folder}/${name}`;
  const [list, total] = [el("div.listing", {}, loading()), el("small", { role: "status" })];
  let [entries, matches, drawn, isWhole, openPath] = [[], [], 0, false, null];

  async function follow(event, path) {
    event.preventDefault();
    const target = await computer.call("files.stat", { path, followSymlinks: true }, signal).catch(() => null);
    location.hash = address(computer.name, "files", target?.type === "directory" ? { path } : linkTo(path));
  }

  const linkTo = (file) => ({ file, q: filter.value });

  function row({ name, type, size: bytes, modifiedAt }) {
    const path = pathOf(name);
    const href = address(computer.name, "files", type === "directory" ? { path } : linkTo(path));
    const title = `${visible(name)}\nChanged ${moment(modifiedAt)}`;
    const cells = [
      icon(ICONS[type]),
      el("span.cut", {}, visible(name)),
      el("small", {}, type === "file" && size(bytes)),
    ];
    const link = el(
      "a",
      { href, title, "data-stop": true, "data-path": path, "aria-current": path === openPath && "true" },
      cells,
    );
    if (type === "symlink") link.addEventListener("click", (event) => follow(event, path).catch(complain));
    return link;
  }

  const end = new IntersectionObserver((seen) => seen.some((it) => it.isIntersecting) && drawMore(BATCH));

  function drawMore(number) {
    end.disconnect();
    list.append(...matches.slice(drawn, (drawn += number)).map(row));
    if (drawn < matches.length) end.observe(list.lastChild);
  }

  function draw(number) {
    const wanted = filter.value.trim().toLowerCase();
    const up = el("a", { href: address(computer.name, "files", { path: parentOf(folder) }), "data-stop": true });
    const { scrollTop } = list;
    [matches, drawn] = [entries.filter(({ name }) => name.toLowerCase().includes(wanted)), 0];
    fill(Object.assign(up, { ariaLabel: "Up one folder" }), icon("back"), "..");
    fill(list, folder !== "/" && !wanted && up, !entries.length && el("p.side-note", {}, "This folder is empty."));
    drawMore(number);
    list.scrollTop = scrollTop;
    const all = `${isWhole ? "" : "the first "}${count(entries.length, "item")}`;
    write(total, wanted ? `${matches.length} of ${all}` : all);
  }

  async function load() {
    const read = [];
    let offset = 0;
    while (offset !== null && read.length < MOST_READ) {
      const page = await computer.call("files.list", { path: folder, limit: 256, offset }, signal);
      read.push(...page.entries);
      offset = page.nextOffset;
      if (offset) write(total, `Reading: ${read.length}`);
    }
    entries = read.sort((one, other) => (other.type === "directory") - (one.type === "directory"));
    isWhole = offset === null;
    draw(Math.max(drawn, BATCH));
    if (takesFocus && document.activeElement === document.body) list.querySelector("[data-stop]")?.focus();
  }

  function mark(path) {
    openPath = path;
    for (const link of list.children) link.ariaCurrent = link.dataset.path === path ? "true" : null;
  }

  const oninput = () => {
    remember({ q: filter.value });
    draw(BATCH);
  };
  const attributes = { type: "search", placeholder: "Filter", value: text, "data-stop": true, oninput };
  const filter = input("q", "Filter this folder", attributes);
  const reload = () =>
    load().catch((error) => signal.aborted || fill(list, failure("Could not list this folder", error)));
  signal.addEventListener("abort", () => end.disconnect());
  reload();
  return { node: el("div.folder", { "data-list": true }, el("div.spread", {}, filter, total), list), reload, mark };
}
