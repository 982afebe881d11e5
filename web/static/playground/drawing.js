// Prompt to picture.

import { element } from "../dom.js";
import { ask } from "./patience.js";

export async function picture(side, question, settings, answer, signal) {
  // Both sides start from the same noise, so that they differ only by their weights.
  question.seed ??= Math.floor(Math.random() * 2 ** 31);
  const body = { prompt: question.text, seed: question.seed, ...settings };
  const [made] = (await ask(side, "/v1/images/generations", body, answer, signal)).data;
  const src = `data:image/png;base64,${made.b64_json}`;
  answer.output.append(
    element("img", { src, alt: `Generated from: ${question.text}` }),
    element("a", { href: src, download: `seed-${body.seed}.png` }, "Save picture"),
  );
  answer.finish(`Seed ${body.seed}`);
}
