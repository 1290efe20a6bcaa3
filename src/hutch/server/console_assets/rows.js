// Lists that follow the host. No row comes, goes or moves while the user points at its list.

/** The element that the pointer last moved over, until the user does something that should show at once. */
let pointedAt = null;
const waiting = new Map();

function pointAt(target) {
  pointedAt = target;
  for (const [parent, show] of [...waiting]) {
    if (!parent.isConnected) waiting.delete(parent);
    else if (!isPointedAt(parent)) show();
  }
}

document.addEventListener("pointermove", (event) => pointAt(event.pointerType === "touch" ? null : event.target));
document.documentElement.addEventListener("pointerleave", () => pointAt(null));
for (const type of ["keydown", "input", "hashchange", "acted"]) addEventListener(type, () => pointAt(null));

export const isPointedAt = (parent) => parent.contains(pointedAt);

/**
 * A function that keeps the children of `parent` in step with a list. `make(item)` gives `{node, update?, remove?}`.
 * A row lasts as long as its key does, and with it what is focused, selected or unfolded in it. While changes wait,
 * `parent` has `data-held`, and a row that is to go is inert.
 */
export function rows(parent, keyOf, make) {
  let known = new Map();

  function hold(items) {
    const now = new Map(items.map((item) => [keyOf(item), item]));
    for (const [key, row] of known) {
      row.node.inert = !now.has(key);
      if (now.has(key)) row.update?.(now.get(key));
    }
    waiting.set(parent, () => show(items));
  }

  function arrange(items) {
    const next = new Map(items.map((item) => [keyOf(item), known.get(keyOf(item)) ?? make(item)]));
    for (const [key, row] of known) {
      if (next.has(key)) continue;
      row.node.remove();
      row.remove?.();
    }
    let at = parent.firstChild;
    for (const item of items) {
      const row = next.get(keyOf(item));
      if (row.node === at) at = at.nextSibling;
      else parent.insertBefore(row.node, at);
      row.node.inert &&= false;
      row.update?.(item);
    }
    known = next;
  }

  function show(items) {
    const keys = [...known.keys()];
    const differs = () => keys.length !== items.length || items.some((item, at) => keyOf(item) !== keys[at]);
    waiting.delete(parent);
    if (parent.toggleAttribute("data-held", isPointedAt(parent) && differs())) hold(items);
    else arrange(items);
  }

  return show;
}
