// Puts each question to every model that is shown, at the same time.

import { clearRefusal, readForm, showRefusal } from "../forms.js";
import { Answer } from "./answer.js";
import { picture } from "./drawing.js";
import { label } from "./labelling.js";
import { Side } from "./side.js";
import { chat, completion } from "./writing.js";

const WAYS = { chat, completion, picture, label_text: label, label_picture: label };
// In base64, and with room for the rest, this fits the 32 MiB of a request.
const MOST_PICTURE_BYTES = 23_000_000;

const [stage, composer, settings, compare, send, stop, clear] = ["stage", "composer", "settings", "compare", "send", "stop", "clear"].map((id) =>
  document.getElementById(id),
);
const field = composer.elements.question;
const sides = [...stage.querySelectorAll(".side")].map((root) => new Side(root));
/** What can stop each answer that is under way, by its side. */
const underWay = new Map();

function showControls() {
  const isBusy = underWay.size > 0;
  if (document.activeElement === (isBusy ? send : stop)) field.focus();
  [send.hidden, stop.hidden] = [isBusy, !isBusy];
}

async function put(side, question) {
  const [answer, stopper] = [new Answer(), new AbortController()];
  side.add(question, answer);
  underWay.set(side, stopper);
  showControls();
  try {
    await WAYS[stage.dataset.mode](side, question, readForm(settings), answer, stopper.signal);
  } catch (error) {
    if (stopper.signal.aborted) return answer.stop();
    if (error.param && settings.elements[error.param]) showRefusal(settings, error);
    // Asking again will not help, so the text is handed back to be changed.
    else if (error.status === 400 && !field.files) field.value ||= question.text;
    answer.fail(error, () => {
      clearRefusal(settings);
      side.dropLast();
      field.focus();
      put(side, question);
    });
  } finally {
    underWay.delete(side);
    showControls();
  }
}

async function readPicture(file) {
  if (file.size > MOST_PICTURE_BYTES) throw new Error("The picture is over 23 MB. Choose a smaller one.");
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(new Error("The file cannot be read. Choose it again."));
    reader.readAsDataURL(file);
  });
  return { text: file.name, picture: reader.result };
}

composer.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!settings.reportValidity()) return;
  try {
    const question = field.files ? await readPicture(field.files[0]) : { text: field.value };
    if (underWay.size) return;
    [composer, settings].forEach(clearRefusal);
    composer.reset();
    for (const side of sides) if (!side.root.hidden) put(side, question);
  } catch ({ message }) {
    showRefusal(composer, { message, param: field.name });
  }
});

field.addEventListener("keydown", (event) => {
  if (field.files || event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});

const stopAll = () => underWay.forEach((stopper) => stopper.abort());
stop.addEventListener("click", stopAll);
clear.addEventListener("click", () => {
  stopAll();
  sides.forEach((side) => side.clear());
  field.focus();
});

function showBase() {
  const [base] = sides;
  base.root.hidden = !compare.checked;
  if (!compare.checked) underWay.get(base)?.abort();
}
if (compare) {
  compare.addEventListener("change", showBase);
  showBase();
}
