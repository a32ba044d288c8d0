// The top of the page: how far the run has come, and its latest figures.

import {
  byId,
  clipped,
  element,
  formatNumber,
  formatShare,
  meter,
} from "../../formats/web/page/elements.js";
import { fillCard } from "./cards.js";

const STATE_NAMES = {
  starting: "Starting",
  training: "Training",
  measuring: "Measuring",
  finished: "Finished",
  interrupted: "Interrupted",
  failed: "Failed",
  disconnected: "Disconnected",
};
const MOST_MEASURES_SHOWN = 3;

export function showState(state) {
  Object.assign(byId("state"), { className: `state ${state}`, textContent: STATE_NAMES[state] });
}

export function showRun(run) {
  showState(run.state);
  if (run.state === "starting") return;
  const share = run.steps ? Math.min(run.step / run.steps, 1) : null;
  const isUnderWay = !run.is_over && share !== null;
  document.title = isUnderWay ? `${Math.floor(100 * share)}% · ${run.title}` : run.title;
  byId("title").textContent = run.title;
  byId("about").textContent = run.about.join(" · ");
  Object.assign(byId("problem"), { hidden: !run.error, textContent: run.error });

  const partOf = (done, total) => formatNumber(done) + (total ? ` of ${formatNumber(total)}` : "");
  const position = [
    `Epoch ${partOf(run.epoch, run.epochs)}`,
    `step ${partOf(run.step, run.steps)}`,
  ];
  if (run.stop_reason) position.push(run.stop_reason);
  fillCard(
    "run",
    element("dl", { className: "figures" }, ...figuresOf(run).map(figure)),
    ...(share === null ? [] : [meter(share)]),
    element("p", { className: "quiet" }, position.join(" · ")),
  );
}

function figuresOf(run) {
  const names = Object.keys(run.results).filter((name) => name !== "loss");
  const validated = names.filter((name) => name.startsWith("val_"));
  const measures = (validated.length ? validated : names).slice(0, MOST_MEASURES_SHOWN);
  const figures = [
    ["Training loss", formatNumber(run.loss)],
    ...measures.map((name) => [measureTitle(name), formatMeasure(name, run.results[name])]),
    ["Steps a second", formatNumber(run.speed, 3)],
    ["Time taken", clock(run.seconds)],
  ];
  return run.is_over ? figures : [...figures, ["Time left", clock(run.seconds_left)]];
}

function figure([title, value]) {
  return element("div", {}, clipped("dt", title, "quiet"), element("dd", {}, value));
}

export function measureTitle(name) {
  const words = name
    .replace(/^val_/, "validation ")
    .replaceAll("_", " ")
    .replace(/\b(mae|mse|rmse|f1)\b/, (letters) => letters.toUpperCase())
    .replace(/\br2\b/, "R²");
  return words.charAt(0).toUpperCase() + words.slice(1);
}

export function formatMeasure(name, value) {
  const isShare = name.endsWith("accuracy") && value !== null && value <= 1;
  return isShare ? formatShare(value) : formatNumber(value);
}

function clock(seconds) {
  if (seconds === null) return "–";
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  const padded = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(whole % 60)}`;
}
