// Images: pull, build, start from, export and delete.

import { may, mayCreate } from "../../access.js";
import { act, request, saveAs } from "../../api.js";
import { button, iconButton, notice, snippet, toast } from "../../controls.js";
import { ask } from "../../dialogs.js";
import { el } from "../../dom.js";
import { count, moment, size, visible } from "../../format.js";
import { askForComputerFrom } from "../create.js";
import { askToBuild, askToPull, buildList } from "./builds.js";
import { actionCell, listPage } from "./list.js";

const shortDigest = (digest) => digest.slice("sha256:".length).slice(0, 12);

/** One for each name, since a name is what is deleted. Newest first. */
async function load(signal) {
  const { images } = await request("POST", "images.list", {}, signal);
  return images
    .reverse()
    .flatMap((image) => (image.names.length ? image.names : [null]).map((name) => ({ ...image, name })));
}

export function imagesPage(context) {
  const mayChange = may("unlimited");

  function row(image) {
    const { name, digest } = image;
    const title = visible(name ?? shortDigest(digest));
    const start = button("New Computer", "plus", () => askForComputerFrom(title, { image: digest }), ".small");
    const save = () => saveAs(`${title.replace(/[^\w.-]/g, "-")}.tar`, "images.export", { image: digest });

    function askToDelete() {
      const text = "Its other names stay, and so do the Computers and snapshots that were made from it.";
      const remove = (_, id) => act("images.delete", { image: name ?? digest }, id);
      page.askAbout(image, { title: `Delete the image ${title}?`, text }, remove);
    }

    const cells = [
      el("th.wraps", { scope: "row" }, name ? title : "Unnamed", el("small.mono.below", {}, shortDigest(digest))),
      el("td", {}, size(image.size)),
      el("td.dim.wraps", {}, moment(image.createdAt)),
      actionCell(
        start,
        mayChange && iconButton(`Export ${title}`, "download", save),
        mayChange && iconButton(`Delete ${title}`, "trash", askToDelete),
      ),
    ];
    return { node: el("tr", {}, cells), update: () => (start.hidden = !mayCreate()) };
  }

  function askToPrune() {
    const text = "This removes the cache of builds, and each unnamed image that no Computer or snapshot has.";
    ask({ title: "Prune?", text, verb: "Prune", danger: true }, async (_, id) => {
      const { images, steps } = await act("images.prune", {}, id);
      toast(`Removed ${count(images.length, "image")} and ${count(steps, "cached step")}.`);
      page.reload();
    });
  }

  const reload = () => page.reload();
  const advice = "An image is the file system that a Computer starts from. With none, it has this machine's /usr.";
  const page = listPage(context, {
    title: "Images",
    noun: "image",
    columns: ["Name", "Compressed", "Added", ""],
    load,
    keyOf: ({ name, digest }) => `${name} ${digest}`,
    textOf: ({ name, digest }) => [name, digest].join(" "),
    row,
    actions: mayChange && [
      button("Prune", null, askToPrune, ".quiet"),
      button("Pull", "download", () => askToPull()),
      button("Build", "plus", () => askToBuild(), ".primary"),
    ],
    above: mayChange && buildList(reload, () => page.body, context.signal),
    empty: notice("layers", "No images", advice, mayChange && snippet("hutch image pull python:3.12")),
  });
  return page;
}
