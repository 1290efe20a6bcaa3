// Numbers and times, as a person reads them.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), UNITS.length - 1);
  const value = bytes / 1024 ** power;
  return `${Number(value.toFixed(value < 100 ? 1 : 0))} ${UNITS[power]}`;
}

export function duration(ms) {
  const seconds = Math.floor(ms / 1000);
  if (seconds < 1) return `${Math.max(ms, 0)} ms`;
  if (seconds < 60) return `${(Math.floor(ms / 100) / 10).toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });

/** The time alone if it is today's. A guest can give a file a time that no calendar has. */
export function moment(ms) {
  const date = new Date(ms);
  if (Number.isNaN(date.getTime())) return "–";
  return (date.toDateString() === new Date().toDateString() ? CLOCK : DAY).format(date);
}

export function ago(ms) {
  const minutes = Math.floor((Date.now() - ms) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 1440) return `${Math.floor(minutes / 60)} h ago`;
  return `${count(Math.floor(minutes / 1440), "day")} ago`;
}

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** Characters that would hide or reorder a command or a name, written out so that it reads as what it is. */
export function visible(text) {
  const hidden = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;
  return text.replace(hidden, (letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`);
}

/** For a place that has one line. Lines that were joined with spaces would read as another command. */
export const oneLine = (text) => text.trimEnd().replaceAll("\n", " ↵ ");

/** A path as it is written from /workspace. */
export const shortPath = (path) => visible(path.replace(/^\/workspace\//, ""));
