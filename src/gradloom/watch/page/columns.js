// Which columns of a table matter, and how the prediction moves with each.

import { element, formatNumber, formatShare } from "../../formats/web/page/elements.js";
import { fillCard, heading, table, tableRow } from "./cards.js";

const MOST_COLUMNS = 25;

export function showColumns({ columns, rows }) {
  const largest = Math.max(...columns.map((column) => column.importance)) || 1;
  const lines = columns.slice(0, MOST_COLUMNS).map(({ name, importance, is_redundant }) => {
    const bar = element("div", { className: is_redundant ? "importance redundant" : "importance" });
    bar.style.width = `${(100 * importance) / largest}%`;
    const remark = is_redundant ? "others tell the same" : "";
    return tableRow("td", [name, formatShare(importance), element("td", {}, bar), remark]);
  });
  const curves = columns.filter(({ values }) => values.length > 1).map(effectFigure);
  fillCard(
    "columns",
    heading("Columns that matter", `from ${formatNumber(rows)} rows`),
    table("importances", ["Column", "Share", "", ""], lines),
    element("div", { className: "effects" }, ...curves),
  );
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A line through the mean predictions at some numbers. Categories and dates stand evenly spaced.
function effectFigure({ name, values, predictions, outcome }) {
  const isNumeric = typeof values[0] === "number";
  const spelled = (value) => (isNumeric ? formatNumber(value) : value || "a gap");
  const isOrdered = isNumeric || values.every((value) => /^\d{4}-\d\d-\d\d$/.test(value));
  const points = values.map((value, at) => ({ value, prediction: predictions[at] }));
  if (!isOrdered) points.sort((a, b) => a.prediction - b.prediction);
  const fractions = (numbers) => {
    const least = Math.min(...numbers);
    return numbers.map((number) => (number - least) / (Math.max(...numbers) - least || 1));
  };
  const xs = fractions(points.map(({ value }, at) => (isNumeric ? value : at)));
  const ys = fractions(points.map(({ prediction }) => prediction));
  const places = points.map((_, at) => [6 + 188 * xs[at], 74 - 68 * ys[at]]);
  const dots = points.map(({ value, prediction }, at) => {
    const title = shape("title", {}, `${spelled(value)}: ${formatNumber(prediction)}`);
    return shape("circle", { cx: places[at][0], cy: places[at][1], r: 3 }, title);
  });
  const line = isOrdered ? [shape("polyline", { points: places.join(" ") })] : [];
  const range = [Math.min, Math.max].map((extreme) => formatNumber(extreme(...predictions)));
  const ends = [points[0], points.at(-1)].map(({ value }) => element("span", {}, spelled(value)));
  return element(
    "figure",
    {},
    element("figcaption", {}, name),
    element("p", { className: "quiet" }, `${outcome}: ${range.join(" to ")}`),
    shape("svg", { viewBox: "0 0 200 80", role: "img", "aria-label": name }, ...line, ...dots),
    element("p", { className: "quiet ends" }, ...ends),
  );
}
