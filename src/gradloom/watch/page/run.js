// The top of the page: how far the run has come, and its latest figures. Once it is over, the
// figures are those of the weights that it ended with.

import {
  byId,
  element,
  formatNumber,
  formatShare,
  meter,
  withUnit,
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

export function showRun({ run, findings, conclusion }) {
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
  const speed = formatNumber(run.speed, 3);
  if (run.is_over) position.push(`${clock(run.seconds)} at ${speed} steps a second`);
  if (run.stop_reason) position.push(run.stop_reason);
  const final = findings?.is_final ? findings : {};
  const scores = conclusion?.scores ?? {};
  const figures = [...scoreFigures(run, final, scores), ...runFigures(run, scores)];
  const remarks = [...keptRemarks(run), ...(conclusion?.notes ?? [])];
  fillCard(
    "run",
    element("dl", { className: "figures" }, ...figures.map(figure)),
    ...remarks.map(remark),
    ...(share === null ? [] : [meter(share)]),
    element("p", { className: "quiet" }, position.join(" · ")),
  );
}

// How good the model is. Each figure is a title, a value, and perhaps a line of small print.
function scoreFigures(run, final, scores) {
  const results = { ...run.results, ...scores };
  const { scatter, baseline } = final;
  const isValidated = final.source === "validation";
  const mainName = scatter ? "r2" : "accuracy";
  const sample = final.count < final.total ? `on ${formatNumber(final.count)} examples` : "";
  const names = Object.keys(results).filter((name) => !/^((val_)?loss|baseline)$/.test(name));
  const validated = names.filter((name) => name.startsWith("val_"));
  const figures = (validated.length ? validated : names)
    .slice(0, MOST_MEASURES_SHOWN)
    .map((name) => [measureTitle(name), formatMeasure(name, results[name])]);
  if (!isValidated || !(scatter || final.confusion)) return figures;

  if (!validated.includes(`val_${mainName}`)) {
    const score = formatMeasure(mainName, scatter ? scatter.r2 : final.accuracy);
    figures.push([measureTitle(`val_${mainName}`), score, sample]);
  }
  if (baseline) {
    figures.push([
      measureTitle(`baseline_${mainName}`),
      formatMeasure(mainName, scores.baseline ?? baseline.score),
      `always answering ${scatter ? "the mean" : `“${baseline.answer}”`}`,
    ]);
  }
  if (scatter) {
    const error = ({ mae }) => withUnit(formatNumber(mae), scatter.unit);
    const details = [`in ${scatter.name}`, baseline && `baseline ${error(baseline)}`, sample];
    figures.push(["Mean error", error(scatter), details.filter(Boolean).join("; ")]);
  }
  return figures;
}

function runFigures(run, scores) {
  const validationLoss = scores.val_loss ?? run.results.val_loss;
  const figures = [
    ...(run.kept_epoch === null ? [] : [["Kept epoch", formatNumber(run.kept_epoch)]]),
    ["Training loss", formatNumber(run.loss)],
    ...(validationLoss === undefined ? [] : [["Validation loss", formatNumber(validationLoss)]]),
  ];
  const pace = [
    ["Steps a second", formatNumber(run.speed, 3)],
    ["Time taken", clock(run.seconds)],
    ["Time left", clock(run.seconds_left)],
  ];
  return run.is_over ? figures : [...figures, ...pace];
}

function keptRemarks({ kept_epoch: kept }) {
  if (kept === null) return [];
  return kept === 0
    ? ["No epoch did better than the weights that the run started from. The scores are theirs."]
    : [`The scores are those of the weights of epoch ${formatNumber(kept)}, the best.`];
}

function figure([title, value, smallPrint]) {
  const details = smallPrint ? [element("dd", { className: "quiet small-print" }, smallPrint)] : [];
  const term = element("dt", { className: "quiet" }, title);
  return element("div", {}, term, element("dd", {}, value), ...details);
}

function remark(text) {
  return element("p", { className: text.startsWith("Warning") ? "remark warning" : "remark" }, text);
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
  // R² has the command line's four decimals, so that the baseline's -0.000003 reads as 0.
  if (/(^|_)r2$/.test(name) && value !== null) return formatNumber(+value.toFixed(4) + 0, 5);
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
