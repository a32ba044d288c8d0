// Shows an answer, or why there is none.

import { byId, clipped, element, formatNumber, formatShare, meter } from "./elements.js";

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

// Runs `ask` and shows its answer, unless a newer question has come meanwhile.
export async function showAnswerOf(task, ask) {
  const question = ++latestQuestion;
  const began = performance.now();
  try {
    const answer = await ask();
    if (question !== latestQuestion) return;
    showProblem(null);
    byId("answer").replaceChildren(...answerElements(task, answer));
    byId("timing").textContent = `${Math.ceil(performance.now() - began)} ms`;
  } catch (error) {
    if (question !== latestQuestion) return;
    showProblem(error);
    showHint("No answer.");
  }
}

function answerElements(task, { prediction, probabilities }) {
  if (typeof prediction === "object") {
    const shown = Array.from(prediction.slice(0, MOST_NUMBERS_SHOWN), (x) => +x.toPrecision(7));
    if (prediction.length > shown.length) shown.push("…");
    return [element("pre", { className: "prose" }, shown.join(", "))];
  }
  const headline = (text) => element("p", { id: "prediction" }, text);
  if (!probabilities)
    return [headline(`${formatNumber(prediction, 6)} ${task.target?.unit ?? ""}`.trim())];
  const ranked = probabilities
    .map((share, at) => ({ share, label: task.labels[at] }))
    .sort((a, b) => b.share - a.share);
  const rows = ranked.slice(0, MOST_CLASSES_SHOWN).map(({ share, label }) => {
    const figure = element("span", { className: "quiet" }, formatShare(share));
    return element("li", {}, clipped("span", label), figure, meter(share));
  });
  return [headline(String(prediction)), element("ol", { className: "classes" }, ...rows)];
}
