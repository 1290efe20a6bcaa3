// What a Computer uses. Asking neither wakes it nor keeps it awake.

import { el, redraw, svg } from "../dom.js";
import { count, size } from "../format.js";
import { poll } from "../lifetime.js";

const POINTS = 30;

/** A function that reads the usage, and adds the CPUs that were busy since its last reading. */
export function meter(computer) {
  let last;
  return async (signal) => {
    const usage = await computer.call("limits.usage", {}, signal);
    const now = { at: performance.now(), cpuMs: usage.cpuMs };
    const comparable = last?.cpuMs != null && now.cpuMs !== null && now.cpuMs >= last.cpuMs;
    const cpus = comparable ? (now.cpuMs - last.cpuMs) / (now.at - last.at) : null;
    last = now;
    return { ...usage, cpus };
  };
}

export const percent = (cpus) => `${Math.round(cpus * 100)}%`;

function sparkline(values, least) {
  if (values.length < 2) return null;
  const top = Math.max(least, ...values) * 1.15;
  const points = values.map((value, at) => `${(at / (values.length - 1)) * 100},${29 - (value / top) * 28}`).join(" ");
  const frame = { class: "sparkline", viewBox: "0 0 100 30", preserveAspectRatio: "none", "aria-hidden": "true" };
  return svg("svg", frame, svg("polygon", { points: `0,30 ${points} 100,30` }), svg("polyline", { points }));
}

function tile(label, format, least) {
  const node = el("div.tile");
  let values = [];
  const show = (value, note) => {
    values = value === null || !least ? [] : [...values, value].slice(-POINTS);
    const reading = el("b", {}, value === null ? "–" : format(value));
    redraw(node, [value, note, values], () => [
      el("dt", {}, label),
      el("dd", {}, reading, el("small", {}, note), sparkline(values, least)),
    ]);
  };
  show(null, "");
  return { node, show };
}

function bound({ value, enforcedBy }, format, perProcess = false) {
  if (value === null) return "no limit";
  return perProcess && enforcedBy === "rlimit" ? `${format(value)} a process` : `of ${format(value)}`;
}

export function usageStrip(computer, signal) {
  const read = meter(computer);
  const [cpu, memory] = [tile("CPU", percent, 1), tile("Memory", size, 32 * 2 ** 20)];
  const [processes, disk] = [tile("Processes", String), tile("Disk", size)];
  const step = async () => {
    const { limits, ...usage } = await read(signal);
    cpu.show(
      usage.cpus,
      bound(limits.cpus, (value) => count(value, "CPU")),
    );
    memory.show(
      usage.memoryBytes,
      bound(limits.memoryMiB, (value) => size(value * 2 ** 20), true),
    );
    processes.show(
      usage.processes,
      bound(limits.processes, (value) => value.toLocaleString()),
    );
    disk.show(usage.diskFreeBytes, "free, shared");
  };
  const tiles = [cpu, memory, processes, disk];
  const refresh = poll(signal, 1500, step, () => tiles.forEach((it) => it.show(null, "unknown")));
  return {
    node: el(
      "dl.usage.card",
      { "aria-label": "Usage" },
      tiles.map((it) => it.node),
    ),
    refresh,
  };
}
