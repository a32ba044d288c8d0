// What the model does with examples: classes, numbers or text.

import {
  bytesOfBase64,
  clipped,
  element,
  formatNumber,
  formatShare,
  pictureCanvas,
} from "../../formats/web/page/elements.js";
import { fillCard, heading, table, tableRow, themeColour } from "./cards.js";
import { axis, makeChart } from "./charts.js";

export function showFindings(findings) {
  for (const id of ["confusion", "scatter", "mistakes", "samples"]) fillCard(id);
  if (findings?.confusion) showConfusion(findings);
  if (findings?.scatter) showScatter(findings);
  if (findings?.mistakes) showMistakes(findings);
  if (findings?.samples) showSamples(findings);
}

function basisOf({ count, source, step, is_final: isFinal }) {
  const moment = isFinal ? "with the final weights" : `at step ${formatNumber(step)}`;
  return `${formatNumber(count)} ${source} examples, ${moment}`;
}

function showConfusion(findings) {
  const { labels, counts } = findings.confusion;
  const grid = element("div", { className: "matrix" }, element("span"));
  grid.style.setProperty("--classes", labels.length);
  grid.classList.toggle(
    "slanted",
    labels.some((label) => label.length > 36 / labels.length),
  );
  grid.append(
    ...labels.map((label) => element("div", { className: "across" }, clipped("span", label))),
  );
  counts.forEach((row, truth) => {
    const total = row.reduce((a, b) => a + b);
    const cells = row.map((count, guess) => {
      const title = `${labels[truth]} taken for ${labels[guess]}: ${count} of ${total}`;
      const cell = element(
        "span",
        { title, className: truth === guess ? "cell right" : "cell wrong" },
        count || "",
      );
      // The root lets rare mistakes show beside the diagonal.
      const strength = Math.sqrt(count / (total || 1));
      cell.style.setProperty("--strength", `${100 * strength}%`);
      cell.classList.toggle("strong", strength > 0.7);
      return cell;
    });
    grid.append(clipped("span", labels[truth], "down"), ...cells);
  });
  const caption = `Rows are true classes, and columns predicted. ${formatShare(findings.accuracy)} are right.`;
  fillCard(
    "confusion",
    heading("Confusion matrix", basisOf(findings)),
    element("div", { className: "scrolls" }, grid),
    element("p", { className: "quiet caption" }, caption),
  );
}

function showScatter(findings) {
  const { name, truths, predictions, r2, mae } = findings.scatter;
  const holder = element("div", { className: "chart tall", role: "img", ariaLabel: "scatter" });
  const caption = `R² is ${formatNumber(r2, 3)}, and the mean absolute error ${formatNumber(mae)}.`;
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

function drawDiagonal({ ctx: context, bbox: box }) {
  context.save();
  context.strokeStyle = themeColour("second");
  context.lineWidth = 1.5 * devicePixelRatio;
  context.setLineDash([5 * devicePixelRatio, 5 * devicePixelRatio]);
  context.stroke(new Path2D(`M${box.left} ${box.top + box.height} l${box.width} ${-box.height}`));
  context.restore();
}

function showMistakes({ mistakes, picture_shape: shape, confusion }) {
  const title = heading(
    "Worst mistakes",
    confusion ? "the most confident first" : "the largest first",
  );
  const named = (value) => (confusion ? value : formatNumber(value, 5));
  const sizeOf = ({ size }) => (confusion ? formatShare(size) : formatNumber(size));
  if (mistakes.length === 0) {
    fillCard(
      "mistakes",
      title,
      element("p", { className: "quiet nothing" }, "None of these examples is wrong."),
    );
  } else if (shape) {
    const figures = mistakes.map((mistake) =>
      element(
        "figure",
        { title: `Example ${mistake.example}: ${sizeOf(mistake)}` },
        pictureCanvas(bytesOfBase64(mistake.picture), shape),
        clipped("p", named(mistake.predicted), "predicted"),
        clipped("p", named(mistake.truth), "truth"),
      ),
    );
    fillCard("mistakes", title, element("div", { className: "gallery" }, ...figures));
  } else {
    const rows = mistakes.map((mistake) =>
      tableRow("td", [
        String(mistake.example),
        clipped("td", named(mistake.truth)),
        clipped("td", named(mistake.predicted)),
        sizeOf(mistake),
      ]),
    );
    const titles = ["Example", "True", "Predicted", confusion ? "Confidence" : "Error"];
    fillCard("mistakes", title, table(confusion ? "wrong-classes" : "wrong-numbers", titles, rows));
  }
}

function showSamples({ prompt, samples }) {
  const figures = samples.map(({ step, text }) =>
    element(
      "figure",
      {},
      element("figcaption", { className: "quiet" }, `Step ${formatNumber(step)}`),
      element("pre", { className: "prose" }, element("b", {}, prompt), text),
    ),
  );
  fillCard(
    "samples",
    heading("Samples", "the same prompt and the same draws each time"),
    element("div", { className: "samples" }, ...figures),
  );
}
