// The form that says how a file is read. It is an element of its own because a live page can gain it late.

import { call } from "../api.js";
import { element } from "../dom.js";
import { clearRefusal, readForm, showRefusal } from "../forms.js";
import { field } from "./field.js";
import { LAYOUTS, describe } from "./words.js";

// Alpaca's own words for two fields. A column stays chosen when the layout changes.
const SAME_AS = { instruction: "prompt", output: "completion" };
const keyOf = (name) => SAME_AS[name] ?? name;
const nameOf = (shape) => (shape.required.includes("first") ? "contest" : shape.layout);
const TO_REPLACE = /\b[A-Z]{5,}$/;

class MappingForm extends HTMLElement {
  connectedCallback() {
    if (this.form) return;
    this.form = this.querySelector("form");
    const { shapes, given, layout, fields, answers } = JSON.parse(this.dataset.reading);
    const rows = [...this.parentElement.querySelectorAll("[data-column]")];
    this.samples = new Map(rows.map((row) => [row.dataset.column, row.querySelector("p")?.textContent]));
    this.shapes = shapes.filter((shape) => nameOf(shape) in LAYOUTS);
    this.given = given;
    this.layout = this.form.elements.layout;
    this.settings = this.querySelector("[data-settings]");
    this.layout.append(new Option("Detect it", ""), ...Object.entries(LAYOUTS).map(([name, words]) => new Option(words, name)));

    this.layout.addEventListener("change", () => {
      this.mayDetect = false;
      this.showFields();
    });
    this.form.addEventListener("input", ({ target }) => this.noteChange(target));
    this.form.addEventListener("submit", (event) => (event.preventDefault(), this.submit()));

    if (answers.length) return this.offer(answers);
    const turnedOff = Object.entries(given.columns ?? {}).filter(([, column]) => column === "");
    const detected = { layout: layout === "sharegpt" ? "chat" : layout, columns: { ...fields, ...Object.fromEntries(turnedOff) } };
    this.showsDetected = Boolean(layout && this.samples.size);
    this.fill({ mapping: { ...given, ...(this.showsDetected && detected) }, complete: true });
  }

  offer(answers) {
    const box = this.querySelector("[data-answers]");
    this.answers = answers.map((answer) => {
      const words = describe(answer.mapping, this.given);
      const button = element("button", { type: "button", title: words }, element("span", { class: "clip" }, words));
      button.addEventListener("click", () => {
        this.fill(answer);
        this.answers.forEach((other) => (other.ariaPressed = String(other === button)));
      });
      return button;
    });
    box.lastElementChild.append(...this.answers);
    // Answers that name no column offer nothing that the list of layouts does not.
    const isBlank = ({ mapping, complete }) => !complete && Object.values(mapping.columns ?? {}).includes("COLUMN");
    box.hidden = answers.length < 2 || answers.every(isBlank);
    this.answers[0].click();
  }

  fill({ mapping, complete }) {
    const isModel = (value) => !complete && TO_REPLACE.test(value) && !this.samples.has(value);
    const controls = [...this.settings.querySelectorAll("[name]")];
    for (const control of controls) {
      const value = mapping[control.name] ?? "";
      control.required = isModel(value);
      control.value = control.required ? "" : value;
    }
    this.settings.open = !this.samples.size || controls.some((control) => control.value || control.required);
    this.unadapted = Object.values(mapping.columns ?? {}).filter(isModel);
    this.fillColumns(mapping);
    clearRefusal(this.form);
  }

  fillColumns({ layout, columns = {} }) {
    this.named = Object.keys(columns);
    const isBlank = (column) => column === "COLUMN" && !this.samples.has(column);
    this.columns = new Map(this.named.map((name) => [keyOf(name), isBlank(columns[name]) ? undefined : columns[name]]));
    const takesAll = ({ required, optional }) => this.named.every((name) => [...required, ...optional].map(keyOf).includes(keyOf(name)));
    const isGiven = (shape) => takesAll(shape) && shape.required.every((name) => this.columns.has(keyOf(name)));
    const ofLayout = this.shapes.filter((shape) => !layout || shape.layout === layout);
    const shape = ofLayout.find(isGiven) ?? (layout && ofLayout[0]);
    this.layout.value = shape ? nameOf(shape) : "";
    this.mayDetect = Boolean(layout);
    this.showFields();
  }

  get shape() {
    return this.shapes.find((shape) => nameOf(shape) === this.layout.value);
  }

  showFields() {
    const { required, optional } = this.samples.size ? (this.shape ?? { required: this.named, optional: [] }) : { required: [], optional: [] };
    this.shown = [...required, ...optional];
    const fields = (names, isOptional) =>
      names.map((name) => {
        const onChange = (value) => this.columns.set(keyOf(name), value);
        const value = this.columns.get(keyOf(name));
        return field(name, value, { samples: this.samples, isOptional, mayDetect: this.mayDetect && value === undefined, onChange });
      });
    const [main, fold] = [this.querySelector("[data-required]"), this.querySelector("[data-optional]")];
    main.replaceChildren(...fields(required, false));
    fold.lastElementChild.replaceChildren(...fields(optional, true));
    [main.hidden, fold.hidden] = [!required.length, !optional.length];
    fold.open = optional.some((name) => this.columns.get(keyOf(name)) !== undefined);
  }

  noteChange(control) {
    if (control.matches("[data-replace]")) return;
    this.answers?.forEach((button) => (button.ariaPressed = "false"));
    // With other settings the file has other columns, so those that were only detected no longer hold.
    if (this.showsDetected && this.settings.contains(control)) this.fillColumns(this.given);
    this.showsDetected = false;
  }

  mapping() {
    const columns = this.shown.map((name) => [name, this.columns.get(keyOf(name))]);
    const [model] = columns.find(([, value]) => this.unadapted.includes(value)) ?? [];
    if (model) throw Object.assign(new Error("Replace the words in capitals."), { param: `columns.${model}` });
    return { ...readForm(this.form), layout: this.shape?.layout, columns: Object.fromEntries(columns) };
  }

  async submit() {
    if (this.form.ariaBusy) return;
    const path = `/v1/files/${this.dataset.file}`;
    clearRefusal(this.form);
    this.form.ariaBusy = "true";
    try {
      const { id } = await call("POST", `${path}/mapping`, this.mapping());
      // If the old one cannot go, it stays in the list, and no harm is done.
      const isReplaced = this.querySelector("[data-replace]")?.checked && (await call("DELETE", path).catch(() => false));
      location[isReplaced ? "replace" : "assign"](`/datasets/${id}`);
    } catch (error) {
      showRefusal(this.form, error);
    } finally {
      this.form.ariaBusy = null;
    }
  }
}

customElements.define("mapping-form", MappingForm);
