// A guest's picture.

import { el } from "./dom.js";

/** By extension. No SVG: opened on its own, it would be a document of the console's origin. It is shown as text. */
export const PICTURES = new Map(Object.entries({ png: "png", jpg: "jpeg", jpeg: "jpeg", gif: "gif", webp: "webp" }));

/** Null if the bytes are no picture. */
export async function picture(bytes, type, alt) {
  const src = URL.createObjectURL(new Blob([bytes], { type: `image/${type}` }));
  const image = el("img", { src, alt });
  try {
    await image.decode();
    return el("div.picture", {}, image);
  } catch {
    return null;
  } finally {
    URL.revokeObjectURL(src);
  }
}
