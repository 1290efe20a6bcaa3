// The host's HTTP API. Every failure is an ApiError, unless the caller's own signal ended the request.

import { signOut, token } from "./session.js";

export class ApiError extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export const UNREACHABLE = "unreachable";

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

async function send(method, path, body, signal) {
  const presented = token();
  const headers = { Authorization: `Bearer ${presented}`, "Idempotency-Key": mintRequestId() };
  // Under `no-referrer` the standard has a browser send `Origin: null`, which the host would refuse.
  const options = { method, headers, body, signal, credentials: "omit", referrerPolicy: "same-origin" };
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

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));

export class Computer {
  constructor(name) {
    this.name = name;
    this.path = `computers/${encodeURIComponent(name)}`;
  }

  create = (plan) => request("PUT", this.path, plan);
  get = (signal) => request("GET", this.path, undefined, signal);
  delete = () => request("DELETE", this.path);
  call = (operation, input = {}, signal = undefined) => request("POST", `${this.path}/${operation}`, input, signal);

  async *events(operation, input, signal) {
    const response = await send("POST", `${this.path}/${operation}`, JSON.stringify(input), signal);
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

  async download(operation, input, signal) {
    return (await send("POST", `${this.path}/${operation}`, JSON.stringify(input), signal)).blob().catch(unreachable);
  }

  upload = (path, file) => send("POST", `${this.path}/files.upload?${new URLSearchParams({ path })}`, file);

  socket(operation, input) {
    const url = `${location.origin.replace("http", "ws")}/v1/${this.path}/${operation}?${new URLSearchParams(input)}`;
    return Object.assign(new WebSocket(url, ["hutch", `hutch.bearer.${token()}`]), { binaryType: "arraybuffer" });
  }
}
