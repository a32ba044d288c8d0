// The form for a table's row. Its fields take what a spreadsheet's cells would hold.

import { MILLISECONDS_A_DAY } from "../module/dates.js";
import { byId, element, labelled } from "./elements.js";
import { briefAnswer, showAnswerOf } from "./results.js";

// Every value that training never saw gives the same answer, so one choice stands for them all.
const ANOTHER_VALUE = "(another value)";

export function tableForm(model, form) {
  const { columns, target } = model.task;
  const fields = columns.map(fieldOf);
  // On a phone the answer's card is below the form, so this line stays in sight while one types.
  const brief = element("p", { className: "brief", ariaHidden: "true" });
  form.append(
    element("h2", {}, "A row"),
    element("div", { className: "fields" }, ...fields.map((field) => field.root)),
    element("p", { className: "quiet" }, "Leave a field empty if its value is not known."),
    brief,
  );
  const names = (target.parts ?? [target]).map((part) => part.name);
  byId("answer-title").textContent = `Predicted ${names.join(", ")}`;

  const row = () => Object.fromEntries(fields.map(({ name, control }) => [name, control.value]));
  const showOutcome = (answer, notes) => {
    fields.forEach((field) => field.showNotes(notes.filter((note) => note.column === field.name)));
    brief.textContent = answer ? briefAnswer(model.task, answer) : "No answer";
  };
  form.oninput = () => showAnswerOf(model.task, () => model.predict(row()), showOutcome);
  form.oninput();
}

function fieldOf(column, number) {
  const { name, type, unit } = column;
  const control = CONTROLS_BY_TYPE[type](column);
  const remarks = element("div", { id: `notes-${number}`, className: "notes" });
  control.setAttribute("aria-describedby", remarks.id);
  const label = labelled(unit ? `${name} (${unit})` : name, control);
  const className = type === "text" ? "field whole" : "field";
  return {
    name,
    control,
    root: element("div", { className }, label, remarks),
    showNotes(notes) {
      control.ariaInvalid = notes.some((note) => note.isRefusal);
      const line = ({ text, isRefusal }) =>
        element("p", { className: isRefusal ? "note refusal" : "note" }, text);
      remarks.replaceChildren(...notes.map(line));
    },
  };
}

// Each starts at a typical value. Numbers are plain text, because an <input type="number"> drops
// what it does not expect without a word: it makes 391 of 39,1.
const CONTROLS_BY_TYPE = {
  number({ scale: { fill, low, high } }) {
    // A point and three digits could pass for a group of thousands.
    const value = String(+fill.toPrecision(6)).replace(/^-?[1-9]\d{0,2}\.\d{3}$/, "$&0");
    // `low` and `high` lie a whole range outside the values of training. A keypad may lack a minus.
    const hadNegatives = 2 * low + high < -1e-9 * (high - low);
    return textInput({ value, inputMode: hadNegatives ? "text" : "decimal" });
  },

  date({ scale: { fill }, periods }) {
    const typical = new Date(fill * MILLISECONDS_A_DAY).toISOString().replace("T", " ");
    const isClockAlone = fill > 0 && fill < 1;
    const hasClock = isClockAlone || periods.some((days) => days <= 1);
    return textInput({ value: typical.slice(isClockAlone ? 11 : 0, hasClock ? 16 : 10) });
  },

  category({ values }) {
    const choices = [...values.filter((value) => value !== ""), ANOTHER_VALUE];
    const options = choices.map((value) => new Option(value, value));
    return element("select", {}, ...options, new Option("(not known)", ""));
  },

  text: () => element("textarea", { rows: 4 }),
};

function textInput(properties) {
  return element("input", { type: "text", autocomplete: "off", spellcheck: false, ...properties });
}
