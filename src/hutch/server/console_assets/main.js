// The page: the sign-in form, or else the sidebar beside the view that the address names.

import { listComputers } from "./api.js";
import { el, fill } from "./dom.js";
import { icon } from "./icons.js";
import { listenForKeys } from "./keys.js";
import { lives, poll } from "./lifetime.js";
import { route } from "./routes.js";
import { session, signInFromLink, token } from "./session.js";
import { computerView } from "./views/computer.js";
import { overview } from "./views/overview.js";
import { sidebar } from "./views/sidebar.js";
import { signInView } from "./views/sign-in.js";

const app = document.getElementById("app");
const nextSession = lives(new AbortController().signal);

function signedIn(signal) {
  const side = sidebar(signal);
  const main = el("main", { tabindex: -1 });
  const banner = el("div.banner", { role: "alert" });
  const nextView = lives(signal);
  let view, shownName, computers;

  const step = async () => {
    computers = await listComputers(signal);
    fill(banner);
    side.update(computers);
    view.update?.(computers);
  };
  const onError = (error) => {
    const text = `${error.message} Trying again…`;
    if (banner.textContent !== text) fill(banner, icon("alert"), text);
  };
  const refresh = poll(signal, 2000, step, onError);

  function navigate() {
    const where = route();
    if (!view || where.name !== shownName) {
      shownName = where.name;
      view = where.name ? computerView(where.name, refresh, nextView()) : overview(nextView());
      fill(main, view.node);
      document.title = where.name ? `${where.name} · Hutch` : "Hutch";
      if (computers) refresh();
      if (computers && document.activeElement === document.body) main.focus(); // What had the focus is gone.
    }
    view.navigate?.(where);
    if (computers) {
      side.update(computers);
      view.update?.(computers);
    }
  }

  const skip = el("button.button.skip", { onclick: () => main.focus() }, "Skip to the content");
  fill(app, el("div.frame", {}, skip, side.node, el("div.content", {}, banner, main)));
  addEventListener("hashchange", navigate, { signal });
  listenForKeys(signal);
  navigate();
}

function start(reason) {
  const signal = nextSession();
  if (token()) signedIn(signal);
  else signInView(app, reason);
}

session.addEventListener("change", (event) => start(event.detail));
addEventListener("hashchange", signInFromLink);
if (!signInFromLink()) start();
