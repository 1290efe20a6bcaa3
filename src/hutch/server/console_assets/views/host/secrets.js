// The names of secrets, and who has them. No value ever passes through the console.

import { may } from "../../access.js";
import { listComputers, request } from "../../api.js";
import { badge, iconButton, notice, snippet } from "../../controls.js";
import { el, redraw } from "../../dom.js";
import { moment, visible } from "../../format.js";
import { actionCell, computerLinks, listPage } from "./list.js";

/** A plan gives each as NAME or VARIABLE=NAME. */
const secretsOf = ({ plan }) => (plan.secrets ?? []).map((given) => given.split("=").at(-1));

const listStored = async (signal) => (await request("POST", "secrets.list", {}, signal)).secrets;

const listGiven = async (signal) =>
  [...new Set((await listComputers(signal)).flatMap(secretsOf))].sort().map((name) => ({ name }));

export function secretsPage(context) {
  const isOwner = may("owner");

  function ownersCells(secret) {
    const { name, hosts, hasValue, updatedAt } = secret;
    const text = "Its value goes for good, and the connections that used it are closed.";
    const remove = () => request("POST", "secrets.delete", { name });
    const question = { title: `Delete the secret ${name}?`, text, isRepeatable: true };
    const askToDelete = () => page.askAbout(secret, question, remove);
    return [
      el("td.wraps", {}, hosts.length ? visible(hosts.join(", ")) : el("span.dim", {}, "Only where a rule names it")),
      el("td.dim.wraps", {}, hasValue ? moment(updatedAt) : badge("no value: set it again", "warn")),
      actionCell(iconButton(`Delete ${name}`, "trash", askToDelete)),
    ];
  }

  function row(secret) {
    const users = el("td.wraps");
    const update = () => {
      const names = [...page.computers().values()]
        .filter((it) => secretsOf(it).includes(secret.name))
        .map((it) => it.name);
      redraw(users, names, () => computerLinks(names));
    };
    const head = el("th.wraps", { scope: "row" }, el("code", {}, secret.name));
    return { node: el("tr", {}, head, users, isOwner && ownersCells(secret)), update };
  }

  const partial =
    "These are the names in Computers' plans. Only the host's own token can list every secret, or delete one.";
  const advice = "The host puts a secret into a Computer's requests, and the Computer never sees it.";
  const page = listPage(context, {
    title: "Secrets",
    noun: "secret",
    columns: ["Name", "Given to", ...(isOwner ? ["Sent to", "Set", ""] : [])],
    load: isOwner ? listStored : listGiven,
    keyOf: ({ name, updatedAt, version }) => `${name} ${updatedAt} ${version}`,
    textOf: ({ name, hosts = [] }) => [name, ...hosts].join(" "),
    row,
    above: !isOwner && el("p.aside", {}, partial),
    empty: notice(
      "key",
      isOwner ? "No secrets" : "No Computer has a secret",
      advice,
      snippet("hutch secret set API_KEY --host api.example.com"),
    ),
  });
  return page;
}
