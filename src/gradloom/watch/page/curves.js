// A chart for the loss, for each metric and for the learning rate, all over the run's steps.

import { byId, element, formatNumber } from "../../formats/web/page/elements.js";
import { heading, themeColour } from "./cards.js";
import { axis, drawDashed, formatTick, makeChart } from "./charts.js";
import { formatMeasure, measureTitle } from "./run.js";

const COLOUR_NAMES = { training: "accent", validation: "second", rate: "good" };
const MOST_POINTS_MARKED = 40;
const MOST_POWERS_MARKED = 6;
// A loss that spans more than this factor is drawn on a logarithmic axis.
const WIDEST_LINEAR_SPAN = 30;

const curveCards = new Map();

// Each curve is { name, lines: { training: [steps, values], validation: [steps, values] } }.
export function showCurves({ curves, last_step: lastStep, kept_step: keptStep }) {
  const kept = new Map(curveCards);
  curveCards.clear();
  for (const curve of curves) {
    const layout = JSON.stringify([curve.name, Object.keys(curve.lines), isLogarithmic(curve)]);
    curveCards.set(layout, kept.get(layout) ?? new CurveCard(curve));
  }
  const cards = [...curveCards.values()];
  if (cards.length !== kept.size || cards.some((card) => !card.root.isConnected)) {
    byId("curves").replaceChildren(...cards.map((card) => card.root));
  }
  cards.forEach((card, at) => card.update(curves[at].lines, lastStep, keptStep));
}

function isLogarithmic({ name, lines }) {
  const values = Object.values(lines).flatMap(([, own]) => own.filter((value) => value !== null));
  const least = Math.min(...values);
  return name === "loss" && least > 0 && Math.max(...values) > WIDEST_LINEAR_SPAN * least;
}

class CurveCard {
  constructor(curve) {
    this.name = curve.name;
    this.roles = Object.keys(curve.lines);
    this.isLogarithmic = isLogarithmic(curve);
    this.readings = this.roles.map(() => element("b"));
    this.position = element("span");
    this.holder = element("div", { className: "chart", role: "img", ariaLabel: curve.name });
    const keys = this.roles.map((role, at) =>
      element(
        "span",
        { className: `key ${role}` },
        role === "rate" ? "" : `${role} `,
        this.readings[at],
      ),
    );
    this.root = element(
      "section",
      { className: curve.name === "loss" ? "card curve loss" : "card curve" },
      heading(measureTitle(curve.name), this.position),
      this.holder,
      element("p", { className: "keys quiet" }, ...keys),
    );
  }

  update(lines, lastStep, keptStep) {
    this.lines = Object.values(lines);
    this.lastStep = lastStep;
    this.keptStep = keptStep;
    const data = uPlot.join(this.lines);
    this.chart ??= makeChart(this.holder, this.options(), data);
    this.chart.setData(data);
    this.holder.dataset.points = data[0].length;
    this.read();
  }

  // Shows the values nearest to the pointer, or else those of the kept epoch, or else the latest.
  read() {
    const left = this.chart?.cursor.left ?? -1;
    const step = left >= 0 ? this.chart.posToVal(left, "x") : (this.keptStep ?? this.lastStep);
    const scaleName = this.isLogarithmic ? "log scale, by step" : "by step";
    const resting = this.keptStep === null ? scaleName : `${scaleName}; dashed: kept`;
    this.position.textContent = left >= 0 ? `step ${formatNumber(Math.round(step))}` : resting;
    this.lines.forEach(([steps, values], at) => {
      const distances = steps.map((own) => Math.abs(own - step));
      const value = values[distances.indexOf(Math.min(...distances))];
      this.readings[at].textContent = formatMeasure(this.name, value ?? null);
    });
  }

  markKeptStep(chart) {
    if (this.keptStep === null) return;
    const { top, height } = chart.bbox;
    drawDashed(chart, `M${chart.valToPos(this.keptStep, "x", true)} ${top} v${height}`, "quiet");
  }

  options() {
    const line = (role, at) => {
      const colour = () => themeColour(COLOUR_NAMES[role]);
      const isMarked = () => this.lines[at][0].length <= MOST_POINTS_MARKED;
      const points = { show: isMarked, size: 6, stroke: colour, fill: colour };
      return { stroke: colour, width: 1.75, pxAlign: 0, spanGaps: true, points };
    };
    const asPercent = (share) => `${formatTick(100 * share)}%`;
    const fromZero = (chart, least, most) => [0, 1.1 * most || 1];
    const snug = (chart, least, most) => [least / 1.2, most * 1.2];
    const upright = this.isLogarithmic ? { distr: 3, range: snug } : {};
    const ticks = this.isLogarithmic ? { splits: powersOfTen, filter: (chart, all) => all } : {};
    return {
      series: [{}, ...this.roles.map(line)],
      scales: {
        x: { time: false, range: () => [0, Math.max(this.lastStep, 1)] },
        y: this.roles[0] === "rate" ? { range: fromZero } : upright,
      },
      axes: [
        axis({ grid: { show: false }, space: 60, filter: (chart, all) => all.map(wholeOnly) }),
        axis({ space: 36, ...ticks }, this.name.endsWith("accuracy") ? asPercent : formatTick),
      ],
      cursor: { y: false, drag: { x: false }, points: { show: false }, sync: { key: "steps" } },
      hooks: { setCursor: [() => this.read()], draw: [(chart) => this.markKeptStep(chart)] },
    };
  }
}

function wholeOnly(tick) {
  return Number.isInteger(tick) ? tick : null;
}

function powersOfTen(chart, axisNumber, least, most) {
  const [first, last] = [Math.ceil(Math.log10(least)), Math.floor(Math.log10(most))];
  const stride = Math.ceil((last - first + 1) / MOST_POWERS_MARKED);
  const powers = [];
  for (let power = last; power >= first; power -= stride) powers.unshift(Number(`1e${power}`));
  return powers;
}
