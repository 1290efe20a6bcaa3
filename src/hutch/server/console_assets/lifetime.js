// Work that goes on for as long as a view does. A view's life is an AbortSignal.

import { ApiError } from "./api.js";

/** A function that ends the life which it gave last, and gives a new one within `signal`. */
export function lives(signal) {
  let current;
  return () => {
    current?.abort();
    current = new AbortController();
    return AbortSignal.any([signal, current.signal]);
  };
}

/** Settles after `ms`, or sooner once `signal` has ended. */
export function pause(ms, signal) {
  return new Promise((resolve) => {
    const done = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", done);
      resolve();
    };
    const timer = setTimeout(done, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", done);
  });
}

/**
 * Call `step` now and then `ms` after each call, but not while the tab is hidden. A step that returns false is the
 * last. Returns a function that asks for a step at once.
 */
export function poll(signal, ms, step, onError = () => {}) {
  const nextRest = lives(signal);
  document.addEventListener("visibilitychange", nextRest, { signal });
  (async () => {
    while (!signal.aborted) {
      const rest = nextRest();
      try {
        if (!document.hidden && (await step()) === false) return;
      } catch (error) {
        if (signal.aborted) return;
        if (!(error instanceof ApiError)) reportError(error);
        onError(error);
      }
      await pause(ms, rest);
    }
  })();
  return nextRest;
}
