// A folder of the Computer, beside the file that is picked. No file is polled: reading keeps a Computer awake.

import { button, complain, failure, iconButton, loading, notice } from "../../controls.js";
import { el, fill, write } from "../../dom.js";
import { moment, visible } from "../../format.js";
import { icon } from "../../icons.js";
import { lives, poll } from "../../lifetime.js";
import { address, route } from "../../routes.js";
import { dropped, picked, upload } from "./choosing.js";
import { listing, parentOf } from "./listing.js";
import { uploads } from "./uploads.js";
import { viewer } from "./viewer.js";

/** The query has a folder's `path` or an open `file`, and what `listing` and `viewer` put there. */
export function filesTab(context) {
  const { computer, refresh, onQuery, signal } = context;
  const node = el("div.region.grows", {}, loading());
  const nextBrowser = lives(signal);
  let [open, isDue] = [null, true];

  async function wake() {
    await computer.call("wake");
    refresh();
    check();
  }

  /** Whatever reads files asks this first, since reading would wake it. */
  async function isAwake() {
    const { state } = await computer.get(signal);
    if (state === "awake") return true;
    if (open || isDue) {
      const [advice, offer] = [
        "Its files are kept. Wake it to browse them.",
        button("Wake and browse", "play", wake, ".primary"),
      ];
      fill(node, notice("moon", `${computer.name} is ${state}`, advice, offer));
    }
    [open, isDue] = [null, false];
    nextBrowser();
    return false;
  }

  async function step() {
    if (!(await isAwake())) return;
    if (!open) fill(node, (open = browser({ ...context, isAwake, signal: nextBrowser() })).node);
    else if (isDue) open.show(route().query);
    isDue = false;
  }

  const onError = (error) => open || ((isDue = true) && fill(node, failure("Could not load the files", error)));
  const check = poll(signal, 2000, step, onError);
  onQuery(() => isAwake().then((is) => is && open?.show(route().query), complain));
  return node;
}

function crumbsOf(name, folder) {
  const parts = folder.split("/").filter(Boolean);
  const link = (part, at) =>
    el("a", { href: address(name, "files", { path: `/${parts.slice(0, at).join("/")}` }) }, visible(part));
  return ["/", ...parts].flatMap((part, at) => [at > 0 && icon("chevron"), link(part, at)]);
}

function browser(context) {
  const { computer, isAwake, signal } = context;
  const [nextListing, nextFile] = [lives(signal), lives(signal)];
  const [crumbs, readAt] = [el("div"), el("small.read-at")];
  const [side, shown] = [el("div.side"), el("div.viewer")];
  const advice = "Pick one to read it, or drop files and folders here to upload them.";
  let folder, list;

  function show(query, again = false) {
    const file = query.get("file");
    const asked = file ? parentOf(file) : (query.get("path") ?? "/workspace");
    const wanted = `/${asked.split("/").filter(Boolean).join("/")}`;
    if (wanted !== folder || again) write(readAt, `Read at ${moment(Date.now())}`);
    if (wanted !== folder) {
      list = listing(computer, (folder = wanted), query.get("q"), side.contains(document.activeElement), nextListing());
      fill(side, list.node);
      fill(crumbs, crumbsOf(computer.name, folder));
      pack.hidden = folder === "/";
    } else if (again) list.reload();
    list.mark(file);
    const life = nextFile();
    fill(shown, file ? viewer(context, file, query, life) : notice("file", "No file is open", advice));
  }

  const reload = async () => (await isAwake()) && show(route().query, true);

  function chooser(label, attributes) {
    const onchange = () => {
      upload(computer, folder, picked(picker.files)).catch(complain);
      picker.value = "";
    };
    const picker = el("input", { type: "file", hidden: true, onchange, ...attributes });
    return [button(label, "upload", () => picker.click(), ".small"), picker];
  }

  function ondrop(event) {
    const into = folder;
    event.preventDefault();
    dropped(event.dataTransfer)
      .then((chosen) => upload(computer, into, chosen))
      .catch(complain);
  }

  const saveFolder = () =>
    computer.saveAs(`${folder.split("/").at(-1)}.tar`, "files.download", {
      path: folder,
      archive: true,
      topFolder: true,
    });
  const pack = button("Download folder", "download", saveFolder, ".small");
  const bar = el(
    "div.bar",
    {},
    el("nav.crumbs", { "aria-label": "Folder" }, crumbs),
    el("div.spread", {}, readAt, iconButton("Refresh", "refresh", reload), pack),
    el("div.spread", {}, chooser("Upload", { multiple: true }), chooser("Upload a folder", { webkitdirectory: true })),
  );
  uploads.addEventListener("arrived", ({ detail }) => detail === computer.name && reload().catch(complain), { signal });
  show(route().query);
  const ondragover = (event) => event.preventDefault();
  return { node: el("div.card.files", { ondrop, ondragover }, bar, side, shown), show };
}
