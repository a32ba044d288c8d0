// Shows an answer, or why there is none.

import { byId, element, formatNumber, formatShare, meter, withUnit } from "./elements.js";
import { sharedEndsOf } from "./labels.js";

const MOST_CLASSES_SHOWN = 8;
const MOST_NUMBERS_SHOWN = 1000;

let latestQuestion = 0;

export function showProblem(error) {
  byId("problem").hidden = !error;
  byId("problem").textContent = error?.message ?? "";
}

export function showHint(text) {
  byId("answer").replaceChildren(element("p", { className: "quiet hint" }, text));
  byId("timing").textContent = "";
}

// Runs `ask` and shows its answer, unless a newer question has come meanwhile. `showOutcome` then
// gets the answer, or null, and the notes on the question.
export async function showAnswerOf(task, ask, showOutcome = () => {}) {
  const question = ++latestQuestion;
  const began = performance.now();
  try {
    const answer = await ask();
    if (question !== latestQuestion) return;
    showProblem(null);
    byId("answer").replaceChildren(...answerElements(task, answer), ...cautions(task, answer));
    byId("timing").textContent = `${Math.ceil(performance.now() - began)} ms`;
    showOutcome(answer, answer.notes);
  } catch (error) {
    if (question !== latestQuestion) return;
    // A refusal stands beside its field. Above the form, it would shift the field as one types.
    showProblem(error.notes ? null : error);
    showHint(error.notes ? `No answer. ${error.message}` : "No answer.");
    showOutcome(null, error.notes ?? []);
  }
}

// The answer in one line.
export function briefAnswer(task, { prediction, probabilities, targets, notes }) {
  const share = probabilities && formatShare(probabilities.reduce((a, b) => Math.max(a, b)));
  const caution = notes.length && (notes.length > 1 ? `see ${notes.length} notes` : "see the note");
  const answers = targets
    ? task.target.parts.map((part, at) => `${part.name} ${predictionText(part, prediction[at])}`)
    : [predictionText(targetOf(task), prediction), share];
  return [...answers, caution].filter(Boolean).join(" · ");
}

// What a task with one target predicts: its `labels`, or a number with a `unit`.
function targetOf(task) {
  return { labels: task.labels, unit: task.target?.unit };
}

function predictionText({ labels, unit }, prediction, digits = 6) {
  return labels ? String(prediction) : withUnit(formatNumber(prediction, digits), unit);
}

// A probability says nothing of what was filled in or held back, so the answer points to the notes.
function cautions(task, { notes }) {
  const names = [...new Set(notes.map((note) => note.column))];
  if (names.length === 0) return [];
  const isAll = names.length > 1 && names.length === task.columns.length;
  const where = isAll ? "every field" : names.join(", ");
  const text = `Before you rely on this, see the note${notes.length > 1 ? "s" : ""} on ${where}.`;
  return [element("p", { className: "note caution" }, text)];
}

function answerElements(task, answer) {
  if (!answer.targets) return targetElements(targetOf(task), answer, { id: "prediction" });
  return task.target.parts.flatMap((part) => [
    element("p", { className: "quiet" }, part.name),
    ...targetElements(part, answer.targets[part.name], { className: "prediction" }),
  ]);
}

function targetElements(target, { prediction, probabilities, interval }, headlineProperties) {
  if (typeof prediction === "object") {
    const some = Array.from(prediction.slice(0, MOST_NUMBERS_SHOWN), (x) => +x.toPrecision(7));
    if (prediction.length > some.length) some.push("…");
    return [element("pre", { className: "prose" }, some.join(", "))];
  }
  const headline = element("p", headlineProperties, predictionText(target, prediction));
  if (interval) {
    const [low, high] = interval.map((end) => predictionText(target, end, 4));
    return [headline, element("p", { className: "quiet" }, `90% interval: ${low} to ${high}`)];
  }
  if (!probabilities) return [headline];
  const ranked = probabilities
    .map((share, at) => ({ share, label: target.labels[at] }))
    .sort((a, b) => b.share - a.share);
  const { shorten } = sharedEndsOf(target.labels);
  const rows = ranked.slice(0, MOST_CLASSES_SHOWN).map(({ share, label }) => {
    const name = element("span", { className: "label", title: label }, shorten(label));
    const figure = element("span", { className: "quiet" }, formatShare(share));
    return element("li", {}, name, figure, meter(share));
  });
  return [headline, element("ol", { className: "classes" }, ...rows)];
}
