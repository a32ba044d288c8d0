// Parts that several cards share.

import { byId, element } from "../../formats/web/page/elements.js";

export function heading(title, ...asides) {
  const aside = element("span", { className: "quiet" }, ...asides);
  return element("div", { className: "heading" }, element("h2", {}, title), aside);
}

export function fillCard(id, ...children) {
  byId(id).replaceChildren(...children);
  byId(id).hidden = children.length === 0;
}

// A table's row. A cell is an element, or the text for one.
export function tableRow(tag, cells) {
  const asCell = (cell) => (cell instanceof Element ? cell : element(tag, {}, cell));
  return element("tr", {}, ...cells.map(asCell));
}

export function table(className, titles, rows) {
  const parts = [element("thead", {}, tableRow("th", titles)), element("tbody", {}, ...rows)];
  return element("div", { className: "scrolls" }, element("table", { className }, ...parts));
}

export function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

// Calls `draw` when a canvas in `holder` is out of date: at a new size, or in new colours.
export function keepDrawn(holder, draw) {
  const theme = matchMedia("(prefers-color-scheme: dark)");
  const observer = new ResizeObserver(() => redraw());
  const redraw = () => {
    if (holder.isConnected) return draw();
    observer.disconnect();
    theme.removeEventListener("change", redraw);
  };
  observer.observe(holder);
  theme.addEventListener("change", redraw);
}
