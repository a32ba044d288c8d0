// What the model does with examples: classes, numbers or text.

import {
  bytesOfBase64,
  element,
  formatNumber,
  formatShare,
  pictureCanvas,
  withUnit,
} from "../../formats/web/page/elements.js";
import { sharedEndsOf } from "../../formats/web/page/labels.js";
import { fillCard, heading, table, tableRow, themeColour } from "./cards.js";
import { axis, drawDashed, makeChart } from "./charts.js";
import { confusionElements } from "./confusion.js";
import { formatMeasure } from "./run.js";

export function showFindings(findings) {
  for (const id of ["confusion", "scatter", "mistakes", "samples"]) fillCard(id);
  if (findings?.confusion) showConfusion(findings);
  if (findings?.scatter) showScatter(findings);
  if (findings?.mistakes) showMistakes(findings);
  if (findings?.samples) showSamples(findings);
}

function basisOf({ count, total, source, step, is_final: isFinal }) {
  const moment = isFinal ? "with the kept weights" : `at step ${formatNumber(step)}`;
  const amount = formatNumber(count) + (count < total ? ` of ${formatNumber(total)}` : "");
  return `${amount} ${source} examples, ${moment}`;
}

function showConfusion(findings) {
  const title = heading("Confusion matrix", basisOf(findings));
  fillCard("confusion", title, ...confusionElements(findings));
}

function showScatter(findings) {
  const { name, unit, truths, predictions, r2, mae } = findings.scatter;
  const holder = element("div", { className: "chart tall", role: "img", ariaLabel: "scatter" });
  const error = withUnit(formatNumber(mae), unit);
  const caption = `R² is ${formatMeasure("r2", r2)}, and the mean absolute error ${error}.`;
  fillCard(
    "scatter",
    heading("Predicted against true", basisOf(findings)),
    holder,
    element("p", { className: "quiet caption" }, caption),
  );
  // Both axes have one range, so a perfect model's points lie on the diagonal.
  const all = [...truths, ...predictions];
  const range = uPlot.rangeNum(Math.min(...all), Math.max(...all), 0.05, true);
  const dots = { show: true, size: 6, width: 0, fill: () => `${themeColour("accent")}90` };
  const options = {
    series: [{}, { paths: () => null, points: dots }],
    scales: { x: { time: false, range }, y: { range } },
    axes: [
      axis({ label: `True ${name}`, space: 70 }),
      axis({ label: `Predicted ${name}`, space: 50 }),
    ],
    cursor: { show: false },
    hooks: { drawAxes: [drawDiagonal] },
  };
  makeChart(holder, options, [truths, predictions]);
}

function drawDiagonal(chart) {
  const { left, top, width, height } = chart.bbox;
  drawDashed(chart, `M${left} ${top + height} l${width} ${-height}`, "second");
}

// `originKind` says what an example's `origin` is: "Row", "File" or "Example".
function showMistakes({ mistakes, picture_shape: shape, origin_kind: originKind, confusion }) {
  const title = heading(
    "Worst mistakes",
    confusion ? "the most confident first" : "the largest first",
  );
  if (mistakes.length === 0) {
    const text = element("p", { className: "quiet nothing" }, "None of these examples is wrong.");
    return fillCard("mistakes", title, text);
  }
  const labels = confusion ? mistakes.flatMap(({ truth, predicted }) => [truth, predicted]) : [];
  const { shorten, explanation } = sharedEndsOf(labels);
  const named = (tag, value, className) => {
    const text = confusion ? shorten(value) : formatNumber(value, 5);
    return element(tag, { className, title: value }, text);
  };
  const sizeOf = ({ size }) => (confusion ? formatShare(size) : formatNumber(size));
  const caption = explanation ? [element("p", { className: "quiet caption" }, explanation)] : [];
  if (shape) {
    const figures = mistakes.map((mistake) => {
      const place = originKind === "File" ? mistake.origin : `${originKind} ${mistake.origin}`;
      return element(
        "figure",
        { title: `${place}: ${sizeOf(mistake)}` },
        pictureCanvas(bytesOfBase64(mistake.picture), shape),
        named("p", mistake.predicted, "predicted"),
        named("p", mistake.truth, "truth"),
        element("figcaption", { className: "quiet" }, place),
      );
    });
    fillCard("mistakes", title, element("div", { className: "gallery" }, ...figures), ...caption);
  } else {
    const rows = mistakes.map((mistake) =>
      tableRow("td", [
        mistake.origin,
        named("td", mistake.truth, confusion ? "label" : ""),
        named("td", mistake.predicted, confusion ? "label" : ""),
        sizeOf(mistake),
      ]),
    );
    const titles = [originKind, "True", "Predicted", confusion ? "Confidence" : "Error"];
    const className = confusion ? "wrong-classes" : "wrong-numbers";
    fillCard("mistakes", title, table(className, titles, rows), ...caption);
  }
}

function showSamples({ prompt, samples, is_final: isFinal }) {
  // The newest comes first. At the end, the weights may be those of an earlier step.
  const moment = (step, at) => (isFinal && at === 0 ? "Kept weights" : `Step ${formatNumber(step)}`);
  const figures = samples.map(({ step, text }, at) =>
    element(
      "figure",
      {},
      element("figcaption", { className: "quiet" }, moment(step, at)),
      element("pre", { className: "prose" }, element("b", {}, prompt), text),
    ),
  );
  fillCard(
    "samples",
    heading("Samples", "the same prompt and the same draws each time"),
    element("div", { className: "samples" }, ...figures),
  );
}
