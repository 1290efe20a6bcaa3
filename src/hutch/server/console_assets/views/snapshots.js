// A Computer's snapshots: take, fork, restore and delete.

import { may, mayFork } from "../access.js";
import { act, listSnapshots } from "../api.js";
import { NAME, button, iconButton, input, lineForm, notice, region, table, toast } from "../controls.js";
import { ask } from "../dialogs.js";
import { el } from "../dom.js";
import { moment } from "../format.js";
import { poll } from "../lifetime.js";
import { rows } from "../rows.js";
import { askForFork } from "./create.js";

export const titleOf = (snapshot) => snapshot.name ?? `the snapshot of ${moment(snapshot.createdAt)}`;

export function snapshotsTab({ computer, info, refresh, signal }) {
  const body = el("tbody", { "data-list": true });

  function askToRestore(snapshot) {
    const text = `This ends the processes of ${computer.name} and replaces its files. Later changes are lost.`;
    ask({ title: `Restore ${titleOf(snapshot)}?`, text, verb: "Restore", danger: true }, async (_, id) => {
      await computer.act("snapshots.restore", { snapshot: snapshot.id }, id);
      toast(`Restored ${titleOf(snapshot)}.`);
      refresh();
    });
  }

  function askToDelete(snapshot) {
    const text = "Computers that were made from it are not affected.";
    ask({ title: `Delete ${titleOf(snapshot)}?`, text, verb: "Delete", danger: true }, (_, id) =>
      act("snapshots.delete", { snapshot: snapshot.id }, id).then(reload),
    );
  }

  function row(snapshot) {
    const fork = button("Fork", "fork", () => askForFork(info(), titleOf(snapshot), () => snapshot), ".small");
    const restore = button("Restore", "restore", () => askToRestore(snapshot), ".small");
    const remove = iconButton(`Delete ${titleOf(snapshot)}`, "trash", () => askToDelete(snapshot));
    restore.dataset.stop = "";
    fork.hidden = !mayFork(info());
    const cells = [
      el("th.wraps", { scope: "row" }, snapshot.name ?? "Unnamed", el("small.mono.below", {}, snapshot.id)),
      el("td.dim.wraps", {}, moment(snapshot.createdAt)),
      el("td", {}, el("div.actions", {}, fork, restore, remove)),
    ];
    return { node: el("tr", {}, cells) };
  }

  const show = rows(body, (snapshot) => snapshot.id, row);
  const advice =
    "A snapshot holds this Computer's files at one moment. Restore it later, or fork it into a new Computer.";
  const empty = notice("camera", "No snapshots", advice);
  const content = region("the snapshots", table(["Name", "Taken", ""], body), empty);

  async function step() {
    // Those from before it was made are of an earlier Computer that had its name.
    const snapshots = (await listSnapshots(computer.name, signal)).filter((it) => it.createdAt >= info().createdAt);
    content.show(snapshots.length > 0);
    show(snapshots.reverse());
  }

  const reload = poll(signal, 3000, step, content.fail);
  const typed = input("name", "Snapshot name", { ...NAME, placeholder: "A name, if you like" });
  const take = ({ name }, id) => computer.act("snapshots.create", { name: name || null }, id).then(reload);
  return [lineForm([may("unlimited") && typed], "Take a snapshot", take), content.node];
}
