// The confusion matrix.

import { element, formatShare } from "../../formats/web/page/elements.js";
import { sharedEndsOf } from "../../formats/web/page/labels.js";

// A column's heading has room for this many characters. Longer labels get numbers instead.
const LONGEST_HEADING = 14;
const MOST_COLUMNS_IN_HALF_A_ROW = 10;

// With `has_others`, the last label stands for many classes. The last row may then have one more
// count, of those that were taken for one another.
export function confusionElements({ confusion, accuracy }) {
  const { labels, counts, has_others: hasOthers } = confusion;
  const named = hasOthers ? labels.slice(0, -1) : labels;
  const { shorten, explanation } = sharedEndsOf(named);
  const isNumbered = named.some((label) => shorten(label).length > LONGEST_HEADING);
  const rest = labels.slice(named.length);
  const extra = counts[0].length > labels.length ? ["mixed up"] : [];
  const rowNames = named.map(shorten);
  const columnNames = named.map((label, at) => (isNumbered ? String(at + 1) : shorten(label)));
  rowNames.push(...rest);
  columnNames.push(...rest, ...extra);

  const grid = element("div", { className: "matrix" }, element("span"));
  grid.style.setProperty("--classes", columnNames.length);
  grid.classList.toggle("wide", columnNames.length > MOST_COLUMNS_IN_HALF_A_ROW);
  const isCrowded = (name) => name.length > Math.max(36 / columnNames.length, 2);
  columnNames.forEach((name, at) => {
    const isSlanted = (isNumbered ? [name] : columnNames).some(isCrowded);
    const text = element("span", { title: labels[at] ?? "" }, name);
    grid.append(element("div", { className: isSlanted ? "across slanted" : "across" }, text));
  });
  counts.forEach((row, truth) => {
    const total = row.reduce((a, b) => a + b);
    const cells = row.map((count, guess) => {
      const outcome = truth === guess ? "right" : `taken for ${labels[guess] ?? "one another"}`;
      const title = `${labels[truth]} ${outcome}: ${count} of ${total}`;
      return matrixCell(count, total, truth === guess, title);
    });
    const name = element("span", { className: "down", title: labels[truth] }, rowNames[truth]);
    if (isNumbered && truth < named.length) name.dataset.number = truth + 1;
    grid.append(name, ...cells);
  });
  const caption = [
    `Rows are true classes, and columns predicted. ${formatShare(accuracy)} are right.`,
    extra.length ? `“Mixed up” counts the ${rest[0]} that were taken for one another.` : "",
    explanation,
  ];
  return [
    element("div", { className: "scrolls" }, grid),
    element("p", { className: "quiet caption" }, caption.filter(Boolean).join(" ")),
  ];
}

function matrixCell(count, total, isRight, title) {
  const className = isRight ? "cell right" : "cell wrong";
  const cell = element("span", { title, className }, count || "");
  // The root lets rare mistakes show beside the diagonal.
  const strength = Math.sqrt(count / (total || 1));
  cell.style.setProperty("--strength", `${100 * strength}%`);
  cell.classList.toggle("strong", strength > 0.7);
  return cell;
}
