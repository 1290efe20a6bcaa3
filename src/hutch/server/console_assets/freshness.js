// Whether the page is current. When it is not, a banner says how old it is, and the root has `data-stale`.

import { el, fill } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";

const PATIENCE_MS = 4000;
const root = document.documentElement;

export function freshness(signal) {
  const banner = el("div.banner", { role: "alert" });
  let heardAt;

  function mark(cause) {
    const text = `${cause} ${heardAt ? `What you see is from ${moment(heardAt)}. ` : ""}Trying again…`;
    if (signal.aborted || banner.textContent === text) return;
    fill(banner, icon("alert"), text);
    root.toggleAttribute("data-stale", true);
  }

  /** A host that is frozen takes the request and never answers, so silence counts as well as an error. */
  async function watch(ask) {
    const silence = setTimeout(mark, PATIENCE_MS, "The host does not answer.");
    try {
      await ask();
      heardAt = Date.now();
      fill(banner);
      root.removeAttribute("data-stale");
    } catch (error) {
      mark(error.message);
      throw error;
    } finally {
      clearTimeout(silence);
    }
  }

  signal.addEventListener("abort", () => root.removeAttribute("data-stale"));
  return { banner, watch };
}
