// A text or a picture to its label, with scores.

import { element } from "../dom.js";
import { ask } from "./patience.js";

const MOST_SHOWN = 10;

function row([label, score]) {
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, label),
    element("td", {}, element("progress", { value: score, "aria-hidden": "true" })),
    element("td", {}, `${(100 * score).toFixed(1)}%`),
  );
}

export async function label(side, question, settings, answer, signal) {
  const body = { input: question.picture ?? question.text, ...settings };
  const [found] = (await ask(side, "/v1/classifications", body, answer, signal)).data;
  const scores = Object.entries(found.scores).sort(([, one], [, other]) => other - one);
  answer.output.append(
    element("strong", { class: "verdict" }, found.label),
    element("table", { class: "scores", "aria-label": "Scores" }, element("tbody", {}, ...scores.slice(0, MOST_SHOWN).map(row))),
  );
  answer.finish(scores.length > MOST_SHOWN && `The highest ${MOST_SHOWN} of ${scores.length} labels`);
}
