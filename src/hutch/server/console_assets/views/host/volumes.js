// Volumes, and the Computers that mount them.

import { act, request } from "../../api.js";
import { NAME, iconButton, input, lineForm, notice, toast } from "../../controls.js";
import { el, redraw } from "../../dom.js";
import { actionCell, computerLinks, listPage } from "./list.js";

const load = async (signal) => (await request("POST", "volumes.list", {}, signal)).volumes;

export function volumesPage(context) {
  function row(volume) {
    const { name } = volume;
    const question = { title: `Delete the volume ${name}?`, text: "Its files go for good." };
    const askToDelete = () => page.askAbout(volume, question, (_, id) => act("volumes.delete", { name }, id));
    const [users, remove] = [el("td.wraps"), iconButton(`Delete ${name}`, "trash", askToDelete)];
    const actions = actionCell(remove);
    const update = ({ computers }) => {
      remove.hidden = computers.length > 0;
      remove.toggleAttribute("data-stop", !remove.hidden);
      redraw(users, computers, () => computerLinks(computers));
      users.querySelector("a")?.setAttribute("data-stop", "");
    };
    return { node: el("tr", {}, el("th.wraps", { scope: "row" }, name), users, actions), update };
  }

  /** The API takes a name that exists. Here that would pass for an empty volume. */
  async function create({ name }) {
    if ((await load()).some((volume) => volume.name === name)) toast(`The volume ${name} exists already.`);
    else await request("POST", "volumes.create", { name });
    page.reload();
  }

  const typed = input("name", "Volume name", { ...NAME, required: true, placeholder: "A name for a new volume" });
  const page = listPage(context, {
    title: "Volumes",
    noun: "volume",
    columns: ["Name", "Mounted by", ""],
    load,
    keyOf: (volume) => volume.name,
    textOf: ({ name, computers }) => [name, ...computers].join(" "),
    row,
    above: lineForm([typed], "Create", create),
    empty: notice("volume", "No volumes", "A volume is a folder that Computers can share, and that outlasts them."),
  });
  return page;
}
