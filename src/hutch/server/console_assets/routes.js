// What the address names. Going to an address only ever reads, because any page can send a browser to one.

export const TABS = ["timeline", "terminal", "files", "processes", "previews", "snapshots"];

export function route() {
  const [path, query] = location.hash.split("?");
  const [, name, tab] = /^#\/([a-z0-9][a-z0-9-]{0,62})(?:\/([a-z]+))?$/.exec(path) ?? [];
  return { name, tab: TABS.includes(tab) ? tab : TABS[0], query: new URLSearchParams(query) };
}

export function address(name, tab = TABS[0], query = undefined) {
  return `#/${name}/${tab}${query ? `?${new URLSearchParams(query)}` : ""}`;
}

export function go(...where) {
  location.hash = where.length ? address(...where) : "#/";
}
