// The ports that are admitted for preview, and links to them.

import { button, iconButton, input, lineForm, notice, region, table, toast } from "../controls.js";
import { ask, dialog } from "../dialogs.js";
import { el, rows } from "../dom.js";
import { moment } from "../format.js";
import { poll } from "../lifetime.js";

/** In a tab of its own and never in a frame. It gets no handle on this window, and no copy of its storage. */
export async function openPreview(computer, port) {
  const { previewUrl } = await computer.call("ports.preview", { port });
  window.open(previewUrl, "_blank", "noopener,noreferrer");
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
    el("p", {}, `It needs no token, and works until ${moment(expiresAt)} or until the port is removed.`),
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

  function askToRemove(port) {
    const text = "Every link to it stops working, and open connections are cut.";
    ask({ title: `Remove port ${port}?`, text, verb: "Remove", danger: true }, () =>
      computer.call("ports.remove", { port }).then(reload),
    );
  }

  function row(port) {
    const open = button("Open preview", "external", () => openPreview(computer, port), ".small");
    const link = button("Get a link", "copy", () => showLink(computer, port), ".small");
    const actions = el(
      "div.actions",
      {},
      open,
      link,
      iconButton(`Remove port ${port}`, "trash", () => askToRemove(port)),
    );
    open.dataset.stop = "";
    const inside = el("td.dim.mono", {}, `localhost:${port}`);
    return { node: el("tr", {}, el("th", { scope: "row" }, port), inside, el("td", {}, actions)) };
  }

  const show = rows(body, (port) => port, row);
  const advice = "Expose a port, or start a process with one, to open its server in your browser.";
  const empty = notice("globe", "No ports to preview", advice);
  const content = region("the ports", table(["Port", "Inside the Computer", ""], body), empty);

  async function step() {
    const { ports } = await computer.call("ports.list", {}, signal);
    content.show(ports.length > 0);
    show(ports);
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
