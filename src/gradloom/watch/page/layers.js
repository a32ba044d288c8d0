// The model's layers, with their shapes and their shares of the parameters.

import { element, formatNumber, meter } from "../../formats/web/page/elements.js";
import { fillCard, heading, table, tableRow } from "./cards.js";

export function showLayers(layers) {
  if (!layers) return fillCard("layers");
  const { rows, parameters, trainable } = layers;
  const lines = rows.map((row) => {
    const name = element("span", { className: "quiet" }, row.name);
    const layer = element("td", { title: row.arguments }, row.type, " ", name);
    layer.style.paddingLeft = `${14 * row.depth}px`;
    return tableRow("td", [
      layer,
      row.shape?.join(" × ") ?? "",
      row.parameters ? formatNumber(row.parameters) : "",
      element("td", {}, row.parameters ? meter(row.parameters / parameters) : ""),
    ]);
  });
  const frozen = trainable < parameters ? `, of which ${formatNumber(trainable)} train` : "";
  fillCard(
    "layers",
    heading("Layers", `${formatNumber(parameters)} parameters${frozen}`),
    table("layers", ["Layer", "Output", "Parameters", ""], lines),
  );
}
