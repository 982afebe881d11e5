// A request for a fine-tune, as the text that makes it from a shell or from Python.

const ROUTE = "/v1/fine_tuning/jobs";
// Terminals act on these when they are pasted, and YAML takes some for line breaks or refuses them.
const UNSEEN = /[\0-\t\v-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]/g;

const VALUE_FLAGS = {
  model: "--model",
  validation_file: "--validation",
  name: "--name",
  experiment: "--experiment",
  suffix: "--suffix",
  seed: "--seed",
};
const HYPERPARAMETER_FLAGS = {
  n_epochs: "--epochs",
  batch_size: "--batch-size",
  learning_rate: "--learning-rate",
  max_steps: "--max-steps",
  max_length: "--max-length",
  "lora.rank": "--lora-rank",
};

export const SNIPPETS = { curl, python, cli };

function curl(request) {
  return [
    `curl "$TUNERY_URL${ROUTE}"`,
    '-H "Authorization: Bearer $TUNERY_API_KEY"',
    '-H "Content-Type: application/json"',
    `-d ${word(json(request, 2))}`,
  ].join(" \\\n  ");
}

function python(request) {
  const fields = Object.entries(request).map(([name, value]) => `    ${name}=${literal(value, "    ")},\n`);
  return `import tunery\n\njob = tunery.Client().fine_tuning.create(\n${fields.join("")})\nprint(job.id)`;
}

function cli({ training_file, ...request }) {
  const lines = [training_file ? `tunery tune ${word(training_file)}` : "tunery tune"];
  const flagless = {};
  for (const [name, value] of Object.entries(request)) {
    const flags = flagsFor(name, value);
    if (flags?.every(([, text]) => fitsFlag(text))) lines.push(...flags.map(flag));
    else flagless[name] = value;
  }
  if (Object.keys(flagless).length) lines.push(`--file /dev/stdin <<'JOB'\n${json(flagless, 2)}\nJOB`);
  return lines.join(" \\\n  ");
}

/** Pairs of a flag and its value, or nothing if the command has no flag for this field. */
function flagsFor(name, value) {
  if (name in VALUE_FLAGS) return [[VALUE_FLAGS[name], value]];
  switch (name) {
    case "method":
      return [["--method", value.type], ...leaves(value[value.type].hyperparameters).map(hyperparameterFlag)];
    case "compute":
      return Object.entries(value).map(([key, one]) => [`--${key.replaceAll("_", "-")}`, one]);
    case "sample_prompts":
      return value.map((prompt) => ["--sample-prompt", prompt]);
    case "merge_weights":
    case "skip_invalid_records":
      return value ? [[`--${name.replaceAll("_", "-")}`]] : [];
    case "hold_out":
      return value ? [] : [["--no-hold-out"]];
    default:
      return null;
  }
}

function hyperparameterFlag([name, value]) {
  if (name === "lora" && !value) return ["--full"];
  return name in HYPERPARAMETER_FLAGS ? [HYPERPARAMETER_FLAGS[name], value] : ["--set", `${name}=${value}`];
}

function leaves(object, prefix = "") {
  return Object.entries(object).flatMap(([key, value]) =>
    typeof value === "object" ? leaves(value, `${prefix}${key}.`) : [[prefix + key, value]],
  );
}

// argparse drops a value of two dashes, however it is given.
function fitsFlag(value) {
  return value !== "--" && String(value).search(UNSEEN) < 0;
}

function flag([name, value]) {
  if (value === undefined) return name;
  return `${name}${String(value).startsWith("-") ? "=" : " "}${word(String(value))}`;
}

/** One word for a POSIX shell. */
function word(text) {
  return /^[\w./-][\w./:@=,+-]*$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;
}

function json(value, indent) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, indent).replace(UNSEEN, escape);
}

function literal(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return json(value);
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const key = (name) => (Array.isArray(value) ? "" : `${json(name)}: `);
  const items = Object.entries(value).map(([name, item]) => key(name) + literal(item, inner));
  const line = open + items.join(", ") + close;
  if (line.length + indent.length <= 60 && !line.includes("\n")) return line;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}
