// What the tab's token may do, so that nothing is offered that the host would refuse. The host alone enforces it.

import { request } from "./api.js";

let host = { token: null, computers: null };
let inSight = 0;

export async function learnAccess(signal) {
  host = await request("GET", "host", undefined, signal);
}

/** A limited token can create only those of its Computers that do not exist. */
export const noteComputers = (computers) => (inSight = computers.length);

/** `access` is that of an operation's row: `any`, `unlimited` or `owner`. */
export const may = (access = "any") => ({ any: true, unlimited: !host.computers, owner: !host.token })[access];

/** The token's name. Null for the host's own, which never ends. */
export const tokenName = () => host.token;

/** The only names that it can give a Computer, or null. */
export const allowedNames = () => host.computers;

export const mayCreate = () => !host.computers || host.computers.length > inSight;

export const mayFork = ({ plan }) => mayCreate() && mayDelete(plan);

export function mayDelete({ network, backends, limits, mounts, service, secrets }) {
  const isGranted =
    network.allow.length || mounts.length || secrets.length || service || Object.values(limits).some(Boolean);
  return !host.computers || (!isGranted && backends.join() === "container");
}
