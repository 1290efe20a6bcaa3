// A Computer's snapshots: take, fork, restore and delete.

import { listSnapshots, request } from "../api.js";
import { NAME, button, iconButton, input, lineForm, notice, region, table, toast } from "../controls.js";
import { ask } from "../dialogs.js";
import { el, rows } from "../dom.js";
import { moment } from "../format.js";
import { poll } from "../lifetime.js";
import { askForFork } from "./create.js";

const titleOf = (snapshot) => snapshot.name ?? `the snapshot of ${moment(snapshot.createdAt)}`;

export function snapshotsTab({ computer, info, refresh, signal }) {
  const body = el("tbody", { "data-list": true });

  function askToRestore(snapshot) {
    const text = `This ends the processes of ${computer.name} and replaces its files. Later changes are lost.`;
    ask({ title: `Restore ${titleOf(snapshot)}?`, text, verb: "Restore", danger: true }, async () => {
      await computer.call("snapshots.restore", { snapshot: snapshot.id });
      toast(`Restored ${titleOf(snapshot)}.`);
      refresh();
    });
  }

  function askToDelete(snapshot) {
    const text = "Computers that were made from it are not affected.";
    ask({ title: `Delete ${titleOf(snapshot)}?`, text, verb: "Delete", danger: true }, () =>
      request("POST", "snapshots.delete", { snapshot: snapshot.id }).then(reload),
    );
  }

  function row(snapshot) {
    const fork = button("Fork", "fork", () => askForFork(snapshot, info()), ".small");
    const restore = button("Restore", "restore", () => askToRestore(snapshot), ".small");
    const remove = iconButton(`Delete ${titleOf(snapshot)}`, "trash", () => askToDelete(snapshot));
    fork.dataset.stop = "";
    const cells = [
      el("th", { scope: "row" }, snapshot.name ?? el("span.dim", {}, "Unnamed")),
      el("td.dim.mono.yields.cut", { title: snapshot.id }, snapshot.id),
      el("td.dim", {}, moment(snapshot.createdAt)),
      el("td", {}, el("div.actions", {}, fork, restore, remove)),
    ];
    return { node: el("tr", {}, cells) };
  }

  const show = rows(body, (snapshot) => snapshot.id, row);
  const advice =
    "A snapshot holds this Computer's files at one moment. Restore it later, or fork it into a new Computer.";
  const empty = notice("camera", "No snapshots", advice);
  const content = region("the snapshots", table(["Name", "Id", "Taken", ""], body), empty);

  async function step() {
    const snapshots = await listSnapshots(computer.name, signal);
    content.show(snapshots.length > 0);
    show(snapshots.reverse());
  }

  const reload = poll(signal, 3000, step, content.fail);
  const typed = input("name", "Snapshot name", { ...NAME, placeholder: "A name, if you like" });
  const take = ({ name }) => computer.call("snapshots.create", { name: name || null }).then(reload);
  return [lineForm([typed], "Take a snapshot", take), content.node];
}
