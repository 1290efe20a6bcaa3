// Line icons on a grid of 16.

import { svg } from "./dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5 6.25 6.25 0 0 0 0-12.5z";
const PATHS = {
  alert: `${RING}M8 4.75v3.75M8 11v.1`,
  back: "M10 3.5 5.5 8l4.5 4.5",
  boxes: "M5.5 2h5v4h-5zM1.75 10h5v4h-5zM9.25 10h5v4h-5zM8 6v2M4.25 10V8h7.5v2",
  camera: "M2 5h2.5l1-2h5l1 2H14v8H2zM8 6.75a2 2 0 1 0 0 4 2 2 0 0 0 0-4z",
  check: `${RING}M5.25 8.25l2 2 3.5-4.25`,
  chevron: "M6 3.5 10.5 8 6 12.5",
  close: "M4 4l8 8M12 4l-8 8",
  compare: "M5 2.5v6M2 5.5h6M8.5 12.5h5.5M12.5 2.5l-9 11",
  computer: "M2 3h12v8H2zM5.5 13.75h5",
  copy: "M5.5 5.5h8v8h-8zM10.5 5.5v-3h-8v8h3",
  cross: `${RING}M6 6l4 4M10 6l-4 4`,
  download: "M8 2.5v8M4.75 7.5 8 10.75l3.25-3.25M2.75 13.5h10.5",
  external: "M9.5 2.5h4v4M13.5 2.5l-6 6M11.5 9.5v4h-9v-9h4",
  file: "M3.5 2h5.5l3.5 3.5V14h-9zM9 2v3.5h3.5",
  flag: "M3.5 14V2.5h9l-2 3 2 3h-9",
  folder: "M2 3.25h4.25l1.5 1.75H14v7.75H2z",
  fork: "M4 2.5v2.25C4 7 8 6.5 8 9.25v4.25M12 2.5v2.25C12 7 8 6.5 8 9.25",
  globe: `${RING}M1.75 8h12.5M8 1.75c-3.5 3.5-3.5 9 0 12.5 3.5-3.5 3.5-9 0-12.5z`,
  grid: "M2.5 2.5h4.25v4.25H2.5zM9.25 2.5h4.25v4.25H9.25zM2.5 9.25h4.25v4.25H2.5zM9.25 9.25h4.25v4.25H9.25z",
  key: "M5 8a3 3 0 1 0 0 6 3 3 0 0 0 0-6zM7.2 8.8 13.5 2.5M11.25 4.75l2 2",
  keyboard: "M1.75 4h12.5v8H1.75zM4.5 6.75h.1M8 6.75h.1M11.4 6.75h.1M5.5 9.5h5",
  layers: "M8 2l6 3-6 3-6-3zM2 8l6 3 6-3M2 11l6 3 6-3",
  leave: "M6.5 2.5H2.75v11H6.5M6.5 8h7M10.75 5l3 3-3 3",
  link: "M3.5 13V9.5a3 3 0 0 1 3-3H13M10 3.5l3 3-3 3",
  moon: "M13.5 9.75A5.9 5.9 0 1 1 6.25 2.5a5.5 5.5 0 0 0 7.25 7.25z",
  network: "M5 13.5v-11M2.25 5.25 5 2.5l2.75 2.75M11 2.5v11M8.25 10.75 11 13.5l2.75-2.75",
  pencil: "M2.5 13.5l.6-3L11 2.6 13.4 5l-7.9 7.9zM9.5 4.1l2.4 2.4",
  play: "M4.5 2.75 13 8l-8.5 5.25z",
  plus: "M8 3v10M3 8h10",
  pulse: "M1.5 8h3l2-5 3 10 2-5h3",
  question: `${RING}M6.25 6.4c.3-2 3.5-1.9 3.5 0C9.75 7.6 8 7.6 8 8.9M8 11.1v.1`,
  refresh: "M13.25 8a5.25 5.25 0 1 1-1.6-3.8L13.25 5.75M13.25 2.5v3.25H10",
  restore: "M2.75 8a5.25 5.25 0 1 0 1.6-3.8L2.75 5.75M2.75 2.5v3.25H6",
  spinner: "M8 1.75A6.25 6.25 0 1 1 1.75 8",
  stop: `${RING}M6.25 6.25h3.5v3.5h-3.5z`,
  sun:
    "M8 5.25a2.75 2.75 0 1 0 0 5.5 2.75 2.75 0 0 0 0-5.5zM8 1.5v1M8 13.5v1M1.5 8h1M13.5 8h1" +
    "M3.4 3.4l.7.7M11.9 11.9l.7.7M3.4 12.6l.7-.7M11.9 4.1l.7-.7",
  tag: "M2.25 2.25h5.5l6 6-5.5 5.5-6-6zM5.25 5.25h.1",
  terminal: "M3 4.25 6.75 8 3 11.75M8.5 12H13",
  timeline: "M2.75 4h.1M2.75 8h.1M2.75 12h.1M6 4h7.5M6 8h5M6 12h6.5",
  trash: "M2.75 4.25h10.5M6 4.25v-2h4v2M4 4.25l.6 9.5h6.8l.6-9.5",
  upload: "M8 10.75v-8M4.75 5.75 8 2.5l3.25 3.25M2.75 13.5h10.5",
  volume: "M3 4c0-2.7 10-2.7 10 0v8c0 2.7-10 2.7-10 0zM3 4c0 2.7 10 2.7 10 0M3 8c0 2.7 10 2.7 10 0",
};

export function icon(name) {
  const attributes = { class: `icon icon-${name}`, viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg("svg", attributes, svg("path", { d: PATHS[name] }));
}
