// One field of a mapping: a column to pick, or else a path or test to write.

import { element, prose } from "../dom.js";
import { HINTS, titled } from "./words.js";

/** `samples` maps each column to its first value. `onChange` gets the field's value: undefined for detect, "" for none. */
export function field(name, value, { samples, isOptional, mayDetect, onChange }) {
  const [id, title] = [`field-${name}`, titled(name)];
  const blank = new Option(isOptional || mayDetect ? "Detect it" : "Choose a column", "");
  const [none, written] = [new Option("None"), new Option("A path, a join or a test…")];
  const columns = [...samples.keys()].map((column) => new Option(column, column));
  const select = element("select", { id, required: !isOptional && !mayDetect, "aria-describedby": `${id}-hint` });
  select.append(blank, ...(isOptional || value === "" ? [none] : []), ...columns, written);
  const input = element("input", {
    "aria-label": `${title}, as a path, a join or a test`,
    placeholder: "answers.text[0], a + b, rating >= 4",
    required: true,
    spellcheck: "false",
    autocapitalize: "off",
  });
  const hint = element("small", { id: `${id}-hint` });

  const column = columns.find((option) => option.value === value);
  (column ?? (value === undefined ? blank : value === "" ? none : written)).selected = true;
  input.value = written.selected ? value : "";

  function show() {
    input.hidden = input.disabled = !written.selected;
    // A refusal is shown at the control that has the name.
    [select.name, input.name] = written.selected ? ["", `columns.${name}`] : [`columns.${name}`, ""];
    const example = columns.some((option) => option.selected) && samples.get(select.value);
    hint.replaceChildren(...(example ? [element("q", { class: "clip", dir: "auto" }, example)] : prose(HINTS[name] ?? "")));
  }
  const made = element("div", { class: "field" }, element("label", { for: id }, title), select, input, hint);
  made.addEventListener("input", () => {
    show();
    onChange(blank.selected ? undefined : none.selected ? "" : written.selected ? input.value : select.value);
  });
  show();
  return made;
}
