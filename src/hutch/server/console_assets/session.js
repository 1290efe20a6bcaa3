// The token. It is kept for one tab and never in a cookie, which a browser would also send for other pages.

const KEY = "hutch.token";
const IN_LINK = "#token=";

/** Fires `change` when the tab gains or loses its token. `detail` says why it was lost. */
export const session = new EventTarget();

export const token = () => sessionStorage.getItem(KEY);

export function signIn(value) {
  sessionStorage.setItem(KEY, value);
  session.dispatchEvent(new CustomEvent("change"));
}

export function signOut(reason = "") {
  sessionStorage.clear(); // With the drafts, which may hold as much as the token gave.
  session.dispatchEvent(new CustomEvent("change", { detail: reason }));
}

/** Sign in with the token in the address, if there is one, and take it out of the address bar and the Back button. */
export function signInFromLink() {
  if (!location.hash.startsWith(IN_LINK)) return false;
  const value = location.hash.slice(IN_LINK.length);
  history.replaceState(null, "", "/");
  signIn(value);
  return true;
}
