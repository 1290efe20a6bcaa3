// The page: the sign-in form, or else the sidebar beside the view that the address names.

import { learnAccess, noteComputers } from "./access.js";
import { listComputers } from "./api.js";
import { loading, toast } from "./controls.js";
import { closeDialogs } from "./dialogs.js";
import { el, fill } from "./dom.js";
import { freshness } from "./freshness.js";
import { listenForKeys } from "./keys.js";
import { lives, poll } from "./lifetime.js";
import { PAGES } from "./places.js";
import { placeIn, route } from "./routes.js";
import { session, signInFromLink, token } from "./session.js";
import { computerView } from "./views/computer.js";
import { sidebar } from "./views/sidebar.js";
import { signInView } from "./views/sign-in.js";

const app = document.getElementById("app");
const nextSession = lives(new AbortController().signal);

function signedIn(signal) {
  const side = sidebar(signal);
  const main = el("main", { tabindex: -1 }, loading());
  const fresh = freshness(signal);
  const nextView = lives(signal);
  let view, shownName, computers;

  async function step() {
    if (!computers) await learnAccess(signal);
    computers = await listComputers(signal);
    noteComputers(computers);
    if (view) update();
    else navigate();
  }

  const refresh = poll(signal, 2000, () => fresh.watch(step));

  function update() {
    side.update(computers);
    view.update?.(computers);
  }

  function navigate() {
    if (!computers) return;
    const where = route();
    closeDialogs();
    if (!where.name || where.name !== shownName) {
      const [page, isFirst, life] = [placeIn(PAGES, where.page), !view, nextView()];
      const { name, query } = where;
      shownName = name;
      view = name ? computerView(name, refresh, life) : page.make({ query, refresh, signal: life });
      fill(main, view.node);
      document.title = `${name ?? page.label} · Hutch`;
      if (!isFirst) refresh();
      if (!isFirst && document.activeElement === document.body) main.focus(); // What had the focus is gone.
    }
    view.navigate?.(where);
    update();
  }

  const skip = el("button.button.skip", { onclick: () => main.focus() }, "Skip to the content");
  const held = el("p.held-note", { role: "status" }, "The list has changed. It holds still while you point at it.");
  fill(app, el("div.frame", {}, skip, side.node, el("div.content", {}, fresh.banner, main, held)));
  addEventListener("hashchange", navigate, { signal });
  listenForKeys(signal);
}

function start(reason) {
  const signal = nextSession();
  if (token()) signedIn(signal);
  else signInView(app, reason);
}

/** A browser would leave the page to show a file that is dropped where nothing takes it. */
function refuseDrop(event) {
  if (event.defaultPrevented || !event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") toast("Nothing was uploaded. Drop files on a folder in the Files tab.", "alert");
}

for (const type of ["dragover", "drop"]) addEventListener(type, refuseDrop);
session.addEventListener("change", (event) => start(event.detail));
addEventListener("hashchange", signInFromLink);
if (!signInFromLink()) start();
