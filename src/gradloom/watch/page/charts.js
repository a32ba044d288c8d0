// uPlot, in the page's colours and at the size of its place.

import { formatNumber } from "../../formats/web/page/elements.js";
import { keepDrawn, themeColour } from "./cards.js";

const TICK_FONT = `11px ${getComputedStyle(document.body).fontFamily}`;

export function formatTick(value) {
  const compact = { notation: "compact", maximumSignificantDigits: 4 };
  return Math.abs(value) >= 1e4 ? value.toLocaleString("en", compact) : formatNumber(value, 5);
}

export function axis(options = {}, format = formatTick) {
  return {
    stroke: () => themeColour("quiet"),
    font: TICK_FONT,
    labelFont: TICK_FONT,
    labelSize: 16,
    grid: { stroke: () => themeColour("line"), width: 1 },
    ticks: { show: false },
    values: (chart, ticks) => ticks.map((tick) => (tick === null ? "" : format(tick))),
    // Only an upright axis is given its texts.
    size: (chart, texts, number) =>
      number === 0 ? 24 : 12 + 6.5 * Math.max(2, ...(texts ?? []).map((text) => text.length)),
    ...options,
  };
}

export function makeChart(holder, options, data) {
  const size = () => ({ width: holder.clientWidth, height: holder.clientHeight });
  const defaults = { legend: { show: false }, padding: [8, 18, 0, 0] };
  const chart = new uPlot({ ...size(), ...defaults, ...options }, data, holder);
  keepDrawn(holder, () => chart.setSize(size()));
  return chart;
}

// `path` is SVG path data, in the canvas's own pixels.
export function drawDashed({ ctx: context }, path, colourName) {
  context.save();
  context.strokeStyle = themeColour(colourName);
  context.lineWidth = 1.5 * devicePixelRatio;
  context.setLineDash([5 * devicePixelRatio, 5 * devicePixelRatio]);
  context.stroke(new Path2D(path));
  context.restore();
}
