// Chat and plain completions, as streams.

import { events } from "../api.js";
import { ask } from "./patience.js";

const BROKEN_OFF = "The connection was lost in the middle of the answer.";

async function stream(side, path, body, answer, signal) {
  const response = await ask(side, path, { ...body, stream: true, stream_options: { include_usage: true } }, answer, signal);
  let tokens, finish;
  for await (const { data } of events(response)) {
    if (data === "[DONE]") {
      const remark = finish === "length" ? "Cut off at the limit" : !answer.output.textContent && "It said nothing";
      return answer.finish(remark, tokens && `${tokens} token${tokens === 1 ? "" : "s"}`);
    }
    const { error, usage, choices: [choice] = [] } = JSON.parse(data);
    if (error) throw new Error(error.message);
    answer.write(choice?.delta?.content ?? choice?.text ?? "");
    finish = choice?.finish_reason ?? finish;
    tokens = usage?.completion_tokens ?? tokens;
  }
  throw new Error(BROKEN_OFF);
}

export function chat(side, question, { system, ...settings }, answer, signal) {
  const messages = [
    ...(system ? [{ role: "system", content: system }] : []),
    ...side.history().flatMap(({ asked, said }) => [
      { role: "user", content: asked },
      { role: "assistant", content: said },
    ]),
    { role: "user", content: question.text },
  ];
  return stream(side, "/v1/chat/completions", { messages, ...settings }, answer, signal);
}

export function completion(side, question, settings, answer, signal) {
  return stream(side, "/v1/completions", { prompt: question.text, ...settings }, answer, signal);
}
