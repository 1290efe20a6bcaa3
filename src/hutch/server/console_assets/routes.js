// What the address names. Going to an address only ever reads, because any page can send a browser to one.
//
// `#/NAME/TAB?QUERY` is a tab of a Computer, and `#/-/PAGE?QUERY` a page of the host. No Computer is named `-`.

export function route() {
  const [, path, query] = /^([^?]*)\??(.*)$/s.exec(location.hash);
  const [, name, part] = /^#\/(-|[a-z0-9][a-z0-9-]{0,62})(?:\/([a-z]+))?$/.exec(path) ?? [];
  const place = name && name !== "-" ? { name, tab: part ?? "timeline" } : { page: part ?? "computers" };
  return { ...place, query: new URLSearchParams(query) };
}

function withQuery(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

export const address = (name, tab = "timeline", query = {}) => withQuery(`#/${name}/${tab}`, query);

export const pageAddress = (page, query = {}) => withQuery(page === "computers" ? "#/" : `#/-/${page}`, query);

export function go(...where) {
  location.hash = where.length ? address(...where) : "#/";
}

/** The present address with these values in its query. Null takes one out. */
export function amended(changes) {
  return withQuery(location.hash.split("?")[0] || "#/", { ...Object.fromEntries(route().query), ...changes });
}

/** Note in the address what the view already shows. Nothing is drawn again, and Back gets no further stop. */
export const remember = (changes) => history.replaceState(null, "", amended(changes));

/** What the address calls `name` among `places`, or else the first of them. */
export const placeIn = (places, name) => (Object.hasOwn(places, name) ? places[name] : Object.values(places)[0]);
