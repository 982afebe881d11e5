// What the mapping form calls layouts and fields. Which fields a layout has comes from the service.

export const LAYOUTS = {
  prompt_completion: "Prompt and completion",
  alpaca: "Chat, from an instruction and an answer",
  chat: "Chat, from a list of turns",
  preference: "Preference: chosen and rejected",
  contest: "Preference: two answers and a winner",
  labelled_text: "Labelled text",
  text: "Plain text",
  labelled_images: "Labelled pictures",
  captioned_images: "Captioned pictures",
};

export const HINTS = {
  messages: "The conversation, as a list of turns.",
  prompt: "What the model is given.",
  instruction: "What the user says.",
  completion: "What it should write.",
  output: "What the assistant should answer.",
  input: "Context that follows the prompt.",
  system: "The system prompt.",
  tools: "The tools that it may call.",
  history: "Earlier turns.",
  reasoning: "Thinking that comes before the answer.",
  chosen: "The better answer.",
  rejected: "The worse answer.",
  first_wins: "A test, such as `winner = a`.",
  second_wins: "A test, such as `winner = b`.",
  desirable: "Keeps what passes, such as `rating >= 4`.",
  undesirable: "Leaves out what passes.",
  split: "Says which rows are for training.",
};

export const titled = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

/** An answer, by what it changes. */
export function describe(mapping, given) {
  const { columns = {}, layout, ...settings } = mapping;
  const changed = (values, old = {}) => Object.entries(values).filter(([name, value]) => old[name] !== value);
  // Between these marks, right-to-left text cannot reorder what surrounds it.
  const pair = ([name, value]) => `${titled(name)}: \u2068${value === "" ? "none" : value === "COLUMN" ? "…" : value}\u2069`;
  const order = (name) => (["prompt", "text", "first", "second"].includes(name) ? 0 : 1);
  const fields = changed(columns, given.columns).sort(([a], [b]) => order(a) - order(b));
  const parts = [...fields, ...changed(settings, given)].map(pair);
  if (layout && layout !== given.layout) parts.unshift(`Read as ${layout.replaceAll("_", " ")}`);
  return parts.join(", ") || "Detect it";
}
