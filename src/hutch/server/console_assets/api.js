// The host's HTTP API. Every failure is an ApiError, unless the caller's own signal ended the request.

import { el } from "./dom.js";
import { signOut, token } from "./session.js";

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export const UNREACHABLE = "unreachable";

/** Whether the request may have acted although it failed. */
export const isUnanswered = (error) => [UNREACHABLE, "host_unavailable", "outcome_unknown"].includes(error.code);

/** Whatever goes wrong on the wire, a browser reports it as a TypeError. */
function unreachable(error) {
  if (!(error instanceof TypeError)) throw error;
  throw new ApiError({ code: UNREACHABLE, message: "The host does not answer. Check that it is running." });
}

/** A UUIDv7. A browser sends a request again by itself if a kept connection drops, and it must still act once. */
export function mintRequestId() {
  const random = [...crypto.getRandomValues(new Uint8Array(18))].map((byte) => (byte % 16).toString(16)).join("");
  const digits = `${Date.now().toString(16).padStart(12, "0")}7${random.slice(0, 3)}8${random.slice(3)}`;
  return digits.replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}

async function send(method, path, body, signal, more = {}) {
  const presented = token();
  const headers = { Authorization: `Bearer ${presented}`, "Idempotency-Key": mintRequestId(), ...more };
  const options = { method, headers, body, signal, credentials: "omit" };
  const response = await fetch(`/v1/${path}`, options).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401 && presented && presented === token()) {
    signOut("That token is wrong, has expired or was revoked.");
  }
  const said = await response.json().catch(() => null); // A proxy on the way answers in its own format.
  throw new ApiError(said?.error ?? { code: UNREACHABLE, message: `The host answered with HTTP ${response.status}.` });
}

export async function request(method, path, input, signal) {
  return (await send(method, path, JSON.stringify(input), signal)).json().catch(unreachable);
}

/** A request that must act once. `id` is the one that a button, a form or a dialog hands its action. */
export async function act(path, input, id) {
  const response = await send("POST", path, JSON.stringify(input), undefined, { "Idempotency-Key": id });
  return response.json().catch(unreachable);
}

/** Have the browser save a download as `name`. It follows a link, and so streams to disk and shows the progress. */
export async function saveAs(name, path, input) {
  const response = await send("POST", path, JSON.stringify(input), undefined, { Prefer: "ticket" });
  el("a", { href: (await response.json().catch(unreachable)).path, download: name }).click();
}

export async function* events(path, input, signal, id = mintRequestId()) {
  const response = await send("POST", path, JSON.stringify(input), signal, { "Idempotency-Key": id });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    for (let held = ""; ;) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) return;
      const lines = value.split("\n");
      lines[0] = held + lines[0];
      held = lines.pop();
      for (const event of lines.map((line) => JSON.parse(line))) {
        if (event.error) throw new ApiError(event.error);
        yield event;
      }
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

export async function listComputers(signal) {
  const all = [];
  for (let query = ""; ;) {
    const { computers, nextAfter } = await request("GET", `computers${query}`, undefined, signal);
    all.push(...computers);
    if (nextAfter === null) return all;
    query = `?after=${nextAfter}`;
  }
}

export async function listSnapshots(computer, signal) {
  const all = [];
  for (let after = null; ;) {
    const { snapshots, nextAfter } = await request("POST", "snapshots.list", { computer, after }, signal);
    all.push(...snapshots);
    if (nextAfter === null) return all;
    after = nextAfter;
  }
}

export function bytesOf(base64) {
  const letters = atob(base64);
  const bytes = new Uint8Array(letters.length);
  for (let at = 0; at < bytes.length; at += 1) bytes[at] = letters.charCodeAt(at);
  return bytes;
}

export class Computer {
  /** When the one on the screen was created, if one is. */
  createdAt = null;

  constructor(name) {
    this.name = name;
    this.path = `computers/${encodeURIComponent(name)}`;
  }

  create = (plan) => request("PUT", this.path, plan);
  get = (signal) => request("GET", this.path, undefined, signal);
  delete = () => this.same().then(() => request("DELETE", this.path));
  call = (operation, input = {}, signal = undefined) => request("POST", `${this.path}/${operation}`, input, signal);
  act = (operation, input, id) => this.same().then(() => act(`${this.path}/${operation}`, input, id));
  events = (operation, input, signal) => events(`${this.path}/${operation}`, input, signal);
  saveAs = (name, operation, input) => saveAs(name, `${this.path}/${operation}`, input);

  /** Like `get`, but it fails if another has taken the name of the one on the screen. A poll may not have seen that. */
  async same() {
    const [shown, info] = [this.createdAt, await this.get()];
    if (shown === null || shown === info.createdAt) return info;
    throw new ApiError({ code: "conflict", message: `${this.name} is another Computer now, so nothing was done.` });
  }

  async download(operation, input, signal) {
    return (await send("POST", `${this.path}/${operation}`, JSON.stringify(input), signal)).blob().catch(unreachable);
  }

  /** The first `limit` bytes of a download, and whether it goes on. */
  async start(operation, input, limit, signal) {
    const reader = (await send("POST", `${this.path}/${operation}`, JSON.stringify(input), signal)).body.getReader();
    const pieces = [];
    for (let length = 0; length <= limit;) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) break;
      pieces.push(value);
      length += value.length;
    }
    reader.cancel().catch(() => {});
    const all = new Blob(pieces);
    return { bytes: new Uint8Array(await all.slice(0, limit).arrayBuffer()), isCut: all.size > limit };
  }

  /** Not with `fetch`, which tells nothing of its progress. */
  upload(path, file, onProgress, signal) {
    const sending = new XMLHttpRequest();
    sending.open("POST", `/v1/${this.path}/files.upload?${new URLSearchParams({ path })}`);
    sending.setRequestHeader("Authorization", `Bearer ${token()}`);
    sending.responseType = "json";
    sending.upload.onprogress = ({ loaded }) => onProgress(loaded);
    signal.addEventListener("abort", () => sending.abort());
    sending.send(file);
    const cut = { code: UNREACHABLE, message: "It could not be read, or the host did not answer." };
    return new Promise((resolve, reject) => {
      sending.onloadend = () =>
        sending.status === 200 ? resolve() : reject(new ApiError(sending.response?.error ?? cut));
    });
  }

  socket(operation, input) {
    const url = `${location.origin.replace("http", "ws")}/v1/${this.path}/${operation}?${new URLSearchParams(input)}`;
    return Object.assign(new WebSocket(url, ["hutch", `hutch.bearer.${token()}`]), { binaryType: "arraybuffer" });
  }
}
