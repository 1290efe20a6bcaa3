// All snapshots, also those whose Computer has gone.

import { mayCreate, mayFork } from "../../access.js";
import { act, listSnapshots, saveAs } from "../../api.js";
import { button, iconButton, notice, snippet } from "../../controls.js";
import { el, redraw } from "../../dom.js";
import { moment } from "../../format.js";
import { askForComputerFrom, askForFork } from "../create.js";
import { titleOf } from "../snapshots.js";
import { actionCell, computerLink, listPage } from "./list.js";

export function snapshotsPage(context) {
  /** One from before a Computer was made is of an earlier Computer that had its name. */
  function ownerOf({ computer, createdAt }) {
    const named = page.computers().get(computer);
    return named?.createdAt <= createdAt ? named : null;
  }

  function origin({ computer }, owner) {
    if (owner) return computerLink(computer, "snapshots");
    const earlier = page.computers().has(computer) ? "an earlier " : "";
    return el("span.dim", {}, computer ? `${earlier}${computer}, deleted` : "Imported");
  }

  function row(snapshot) {
    const { id, name, backend, createdAt } = snapshot;
    const title = titleOf(snapshot);
    const fork = button("Fork", "fork", askToFork, ".small");
    const save = () => saveAs(`${name ?? id}.tar.gz`, "snapshots.export", { snapshot: id });
    const takenOf = el("td.wraps");

    function askToFork() {
      const owner = ownerOf(snapshot);
      if (owner) askForFork(owner, title, () => snapshot);
      else askForComputerFrom(title, { snapshot: id, backends: [backend] });
    }

    function askToDelete() {
      const question = { title: `Delete ${title}?`, text: "Computers that were made from it are not affected." };
      page.askAbout(snapshot, question, (_, requestId) => act("snapshots.delete", { snapshot: id }, requestId));
    }

    function update() {
      const owner = ownerOf(snapshot);
      fork.hidden = !(owner ? mayFork(owner) : mayCreate());
      redraw(takenOf, [Boolean(owner), page.computers().has(snapshot.computer)], () => origin(snapshot, owner));
    }

    const [download, remove] = [
      iconButton(`Export ${title}`, "download", save),
      iconButton(`Delete ${title}`, "trash", askToDelete),
    ];
    const actions = actionCell(download, remove);
    download.before(fork);
    const head = el("th.wraps", { scope: "row" }, name ?? "Unnamed", el("small.mono.below", {}, id));
    return { node: el("tr", {}, head, takenOf, el("td.dim.wraps", {}, moment(createdAt)), actions), update };
  }

  const advice = "A snapshot holds a Computer's files at one moment, and outlasts that Computer.";
  const page = listPage(context, {
    title: "All snapshots",
    noun: "snapshot",
    columns: ["Name", "Taken of", "Taken", ""],
    load: async (signal) => (await listSnapshots(null, signal)).reverse(),
    keyOf: (snapshot) => snapshot.id,
    textOf: ({ id, name, computer }) => [id, name, computer].join(" "),
    row,
    empty: notice("camera", "No snapshots", advice, snippet("hutch snapshot create dev")),
  });
  return page;
}
