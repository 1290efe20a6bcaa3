// A Computer's history and its steps as one list, newest first. Only as much of each is read as the screen needs.
//
// The history knows what is running, process starts, and why a command ended. Steps know what became of the files.

const HISTORY_PAGE = 50;
const STEPS_PAGE = 1000;
/** Reading steps makes the host look for what processes have changed, so it is not done at every poll. */
const STEPS_EVERY_MS = 5000;

const RUNS = ["command", "cell"];
const NO_STEPS = [...RUNS, "process"];
const EDITS = ["write", "edit", "patch", "upload", "mkdir", "move", "remove"];
const UNDOINGS = ["rewind", "revert", "restore"];

export const pathsOf = (step) => [...step.added, ...step.changed, ...step.deleted];

/** `kinds` and `status` are as in `history.list`. With `changes`, a step counts if it changed a file. */
export const FILTERS = {
  all: { label: "Everything" },
  running: { label: "Running", status: "running" },
  failed: { label: "Failed", status: "failed" },
  commands: { label: "Commands", kinds: ["command"] },
  edits: { label: "Changed files", kinds: EDITS, changes: true },
  cells: { label: "Cells", kinds: ["cell"] },
  processes: { label: "Process starts", kinds: ["process"] },
  rewinds: { label: "Rewinds and restores", kinds: UNDOINGS },
};

export const isLive = ({ status }) => status === "running" || status === "accepted";

/** Everything that ended after `horizon` is in `known`. */
export class Steps {
  known = [];
  horizon = Infinity;
  #readAt = 0;

  constructor(computer, signal) {
    this.call = (operation, input) => computer.call(operation, input, signal);
  }

  async refresh(isDue) {
    if (!isDue && Date.now() - this.#readAt < STEPS_EVERY_MS) return;
    let after = this.known.at(-1)?.number;
    after ??= Math.max(-1, (await this.call("steps.get", { step: -1 })).number - 2 * HISTORY_PAGE);
    while (after !== null) {
      const { steps, nextAfter } = await this.call("steps.list", { after, limit: STEPS_PAGE });
      this.known.push(...steps);
      after = nextAfter;
    }
    if (this.horizon === Infinity) this.horizon = this.known[0].number ? this.known[0].endedAt : -Infinity;
    this.#readAt = Date.now();
  }

  async extend() {
    const first = this.known[0].number;
    const { steps } = await this.call("steps.list", { after: Math.max(-1, first - 1 - STEPS_PAGE), limit: STEPS_PAGE });
    const older = steps.filter((step) => step.number < first);
    this.known.unshift(...older);
    this.horizon = older[0]?.number ? older[0].endedAt : -Infinity;
  }
}

/** Like `Steps`, for the entries that `wanted` lets through. */
class History {
  known = new Map();
  horizon = Infinity;
  #before = null;

  constructor(computer, wanted, signal) {
    this.wanted = wanted;
    this.list = (input) => computer.call("history.list", { limit: HISTORY_PAGE, ...wanted, ...input }, signal);
  }

  #take({ entries, nextBefore }) {
    for (const entry of entries) this.known.set(entry.id, entry);
    [this.#before, this.horizon] = [nextBefore, nextBefore ? entries.at(-1).startedAt : -Infinity];
  }

  /** Gives whether anything has come or ended. */
  async refresh() {
    const asksRunning = !this.wanted.status && (this.wanted.kinds ?? RUNS).length > 0;
    const [page, running] = await Promise.all([
      this.list(),
      asksRunning && this.list({ status: "running", limit: 256 }),
    ]);
    const now = new Map([...(running.entries ?? []), ...page.entries].map((entry) => [entry.id, entry]));
    const hasMissedSome = page.nextBefore && !this.known.has(page.nextBefore);
    if (hasMissedSome || this.horizon === Infinity) {
      this.known.clear();
      this.#take(page);
    }
    const ended = [...this.known.values()].filter((entry) => isLive(entry) && !now.has(entry.id));
    for (const { id } of ended) {
      const [entry] = (await this.list({ before: id.replace(/0$/, "1"), limit: 1 })).entries;
      if (entry?.id === id) now.set(id, entry);
      else this.known.delete(id);
    }
    const isNew = [...now.values()].some(({ id, status }) => this.known.get(id)?.status !== status);
    for (const [id, entry] of now) this.known.set(id, entry);
    return isNew || hasMissedSome;
  }

  async extend() {
    this.#take(await this.list({ before: this.#before, limit: 256 }));
  }
}

function passes(step, { kinds, status, changes }, search) {
  const holds = (text) => text.toLowerCase().includes(search.toLowerCase());
  if (status === "running" || (status && step.status === "succeeded")) return false;
  if (changes ? !pathsOf(step).length : kinds && !kinds.includes(step.kind)) return false;
  return !search || holds(step.asked) || pathsOf(step).some(holds);
}

const keyOf = (step) => (RUNS.includes(step.kind) ? step.requestId : `step-${step.number}`);

/** An item is an entry, a step, or both in one. Its `key` stays the same when one joins the other. */
function item(key, entry, step) {
  const { cwd = null, backend = null } = step?.input ?? {};
  const requestId = entry ? entry.requestId : RUNS.includes(step.kind) ? key : null;
  return { cwd, backend, ...step, ...entry, key, requestId, step, at: (step ?? entry).endedAt ?? Infinity };
}

/** `steps` is null for a Computer that records none. Gives a function that reads until `isEnough(items)`. */
export function story(computer, steps, filter, search, signal) {
  const kinds = steps ? NO_STEPS.filter((kind) => filter.kinds?.includes(kind) ?? true) : filter.kinds;
  const history = new History(computer, { kinds, status: filter.status, search }, signal);
  const sources = steps ? [history, steps] : [history];
  const horizon = () => Math.max(...sources.map((source) => source.horizon));

  function items() {
    const [found, byKey] = [new Map(), new Map(steps?.known.map((step) => [keyOf(step), step]))];
    for (const entry of history.known.values()) {
      const key = entry.requestId ?? entry.id;
      found.set(key, [key, entry, byKey.get(key)]);
    }
    for (const [key, step] of byKey) {
      if (!found.has(key) && passes(step, filter, search)) found.set(key, [key, null, step]);
    }
    const since = horizon();
    const newestFirst = (one, other) =>
      other.at - one.at || other.step?.number - one.step?.number || other.startedAt - one.startedAt;
    return [...found.values()]
      .map((parts) => item(...parts))
      .filter(({ at }) => at >= since)
      .sort(newestFirst);
  }

  return async (isEnough, isDue) => {
    const hasNews = await history.refresh();
    await steps?.refresh(isDue || hasNews);
    let read;
    while (!isEnough((read = items())) && horizon() > -Infinity) {
      await sources.find((source) => source.horizon === horizon()).extend();
    }
    return { items: read, isAll: horizon() === -Infinity };
  };
}
