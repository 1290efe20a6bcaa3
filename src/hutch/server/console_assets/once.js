// Acting once. A request whose answer was lost may have acted, so the next try must be the same request.

import { isUnanswered, mintRequestId } from "./api.js";

/**
 * A function that calls `action(id)` for some values. While no try with those values has been answered, `id` stays the
 * same. With a `key`, that also holds across a reload.
 */
export function attempts(key = null) {
  let open = key && JSON.parse(sessionStorage.getItem(key));
  const keep = (value) => {
    open = value;
    if (key && value) sessionStorage.setItem(key, JSON.stringify(value));
    else if (key) sessionStorage.removeItem(key);
  };
  return async (values, action) => {
    const asked = JSON.stringify(values);
    if (open?.asked !== asked) keep({ asked, id: mintRequestId() });
    try {
      await action(open.id);
      keep(null);
    } catch (error) {
      if (!isUnanswered(error)) keep(null);
      throw error;
    }
  };
}
