// The ports that are admitted for preview, and links to them.

import { tokenName } from "../access.js";
import { button, iconButton, input, lineForm, notice, region, table, toast } from "../controls.js";
import { ask, dialog } from "../dialogs.js";
import { el, redraw } from "../dom.js";
import { count, moment } from "../format.js";
import { poll } from "../lifetime.js";
import { rows } from "../rows.js";

/** In a tab of its own and never in a frame. It gets no handle on this window, and no copy of its storage. */
export async function openPreview(computer, port) {
  const { previewUrl } = await computer.call("ports.preview", { port });
  window.open(previewUrl, "_blank", "noopener,noreferrer");
}

/** A link ends with the token that made it, and that of `hutch ui` ends with that command. */
function lifetime(expiresAt, token) {
  const sooner = token?.startsWith("console-") ? "`hutch ui` ends" : `the token ${token} is revoked`;
  return `until ${moment(expiresAt)}${token ? `, or until ${sooner}` : ""}`;
}

async function showLink(computer, port) {
  const { previewUrl, expiresAt } = await computer.call("ports.preview", { port });
  const link = input("link", "Link", { class: "mono", readonly: true, value: previewUrl });
  const copy = async () => {
    await navigator.clipboard.writeText(previewUrl);
    node.close();
    toast("Copied the link.");
  };
  const node = dialog(
    `A link to port ${port}`,
    el("p", {}, `It needs no token, and leads to whatever listens on that port ${lifetime(expiresAt, tokenName())}.`),
    link,
    el(
      "footer",
      {},
      button("Close", null, () => node.close()),
      isSecureContext && button("Copy", "copy", copy, ".primary"),
    ),
  );
  link.select();
}

export function previewsTab({ computer, signal }) {
  const body = el("tbody", { "data-list": true });

  async function remove(port) {
    await computer.call("ports.remove", { port });
    const isClaimed = (await computer.call("ports.list")).ports.includes(port);
    const stays = `Revoked the links to port ${port}. It stays listed while its process runs.`;
    toast(isClaimed ? stays : `Removed port ${port}, and revoked its links.`);
    reload();
  }

  function askToRemove(port) {
    const text = "Every link to it stops working, and open connections are cut.";
    ask({ title: `Remove port ${port}?`, text, verb: "Remove", danger: true }, () => remove(port));
  }

  function linkRow({ id, expiresAt, token }) {
    const revoke = button("Revoke", null, () => computer.call("ports.revoke", { id }).then(reload), ".small");
    const cells = [el("td"), el("td.dim.wraps", {}, `A link, ${lifetime(expiresAt, token)}`)];
    return { node: el("tr", {}, cells, el("td", {}, el("div.actions", {}, revoke))) };
  }

  function portRow({ port }) {
    const open = button("Open preview", "external", () => openPreview(computer, port).then(reload), ".small");
    const link = button("Get a link", "copy", () => showLink(computer, port).then(reload), ".small");
    const trash = iconButton(`Remove port ${port}`, "trash", () => askToRemove(port));
    const state = el("td.wraps");
    const update = ({ isAdmitted, links }) => {
      const idle = "Not exposed. Its links will serve whatever takes this port next.";
      open.hidden = link.hidden = !isAdmitted;
      redraw(state, [isAdmitted, links], () => (isAdmitted ? `localhost:${port}, ${count(links, "live link")}` : idle));
    };
    open.dataset.stop = "";
    const actions = el("td", {}, el("div.actions", {}, open, link, trash));
    return { node: el("tr", {}, el("th", { scope: "row" }, port), state, actions), update };
  }

  const show = rows(
    body,
    (it) => it.id ?? it.port,
    (it) => (it.id ? linkRow(it) : portRow(it)),
  );
  const advice = "Expose a port, or start a process with one, to open its server in your browser.";
  const empty = notice("globe", "No ports to preview", advice);
  const content = region("the ports", table(["Port", "Inside the Computer", ""], body), empty);

  async function step() {
    const { ports } = await computer.call("ports.list", {}, signal);
    const { previews } = await computer.call("ports.previews", {}, signal);
    const all = [...new Set([...ports, ...previews.map((it) => it.port)])].sort((one, other) => one - other);
    const withLinks = (port) => {
      const links = previews.filter((it) => it.port === port);
      return [{ port, isAdmitted: ports.includes(port), links: links.length }, ...links];
    };
    content.show(all.length > 0);
    show(all.flatMap(withLinks));
  }

  const reload = poll(signal, 2000, step, content.fail);
  const typed = input("port", "Port", {
    type: "number",
    min: 1,
    max: 65535,
    required: true,
    placeholder: "A port, such as 3000",
  });
  const expose = ({ port }) => computer.call("ports.expose", { port: Number(port) }).then(reload);
  return [lineForm([typed], "Expose", expose), content.node];
}
