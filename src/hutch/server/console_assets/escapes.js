// Escape sequences that xterm.js must not be given.

/** It does each of these as often as its count says, in one go. A count can be two billion. */
const COUNTED = "bILMSTZ";
const MOST_TIMES = 1000;

export function ignoreHugeCounts(terminal) {
  for (const final of COUNTED) {
    terminal.parser.registerCsiHandler({ final }, ([times]) => times > Math.max(MOST_TIMES, terminal.cols));
  }
}
