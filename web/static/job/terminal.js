// Text as a terminal would have left it: colours kept, progress bars in their last state, other controls dropped.

import { element } from "../dom.js";

const CONTROL = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]?|[\x00-\x08\x0b-\x1f\x7f]/g;
const COLOURS = [null, "red", "green", "yellow", "blue", "magenta", "cyan", null];
const PLAIN = { colour: null, bold: false };

/** Nodes that show `text`, with each occurrence of `wanted` marked. */
export function draw(text, wanted = "") {
  const pattern = wanted && new RegExp(wanted.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
  const runs = styledRuns(text.includes("\r") ? lastStates(text, pattern) : text);
  const matches = pattern ? [...runs.map((run) => run.text).join("").matchAll(pattern)] : [];
  const edges = matches.flatMap((match) => [match.index, match.index + match[0].length]);
  const nodes = document.createDocumentFragment();
  let [position, edge] = [0, 0];
  for (const { text, style } of runs) {
    const classes = [style.colour && `ansi-${style.colour}`, style.bold && "ansi-bold"].filter(Boolean).join(" ");
    const [start, end] = [position, position + text.length];
    while (position < end) {
      while (edges[edge] <= position) edge += 1;
      const next = Math.min(edges[edge] ?? end, end);
      const piece = text.slice(position - start, next - start);
      if (edge % 2) nodes.append(element("mark", {}, piece));
      else nodes.append(classes ? element("span", { class: classes }, piece) : piece);
      position = next;
    }
  }
  return nodes;
}

/** A carriage return draws over its line. A search must still show the state that it found. */
function lastStates(text, pattern) {
  const lastState = (line) => {
    const states = line.split("\r");
    const shown = (state) => state.replace(CONTROL, "");
    const found = pattern && states.findLast((state) => shown(state).search(pattern) >= 0);
    return found || (states.findLast((state) => shown(state).trim()) ?? "");
  };
  return text.split("\n").map(lastState).join("\n");
}

function styledRuns(text) {
  const runs = [];
  let [style, from] = [PLAIN, 0];
  for (const control of text.matchAll(CONTROL)) {
    runs.push({ text: text.slice(from, control.index), style });
    from = control.index + control[0].length;
    if (control[2] === "m") style = restyled(style, control[1].split(";").map(Number));
  }
  runs.push({ text: text.slice(from), style });
  return runs;
}

function restyled({ colour, bold }, codes) {
  while (codes.length) {
    const code = codes.shift();
    if (code === 0) ({ colour, bold } = PLAIN);
    else if (code === 1 || code === 22) bold = code === 1;
    else if (code === 39) colour = null;
    else if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = COLOURS[code % 10];
    // An exact colour might be unreadable in one theme, so its numbers are skipped.
    else if (code === 38 || code === 48) codes.splice(0, codes[0] === 5 ? 2 : 4);
  }
  return { colour, bold };
}
