// Building the page. A string is only ever a text node or an attribute's value, so no text becomes markup.

const present = (children) => children.flat().filter((child) => child || child === 0);

/** `el("a.button.small", {href, onclick}, "text", child)`. An attribute that is false or null is left out. */
export function el(kind, attributes = {}, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...present(children));
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export const fill = (parent, ...children) => parent.replaceChildren(...present(children));

const drawn = new WeakMap();

/** Fill `parent` with `draw()` unless `state` is what it last showed, so that a poll spares focus and selection. */
export function redraw(parent, state, draw) {
  const now = JSON.stringify(state);
  if (drawn.get(parent) === now) return;
  drawn.set(parent, now);
  fill(parent, draw());
}

/** Set a node's text if it differs. Even the same text would have the browser lay the page out again. */
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
