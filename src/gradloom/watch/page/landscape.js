// The loss over a plane through the trained weights, as a surface that can be turned.

import { element, formatNumber } from "../../formats/web/page/elements.js";
import { fillCard, heading, keepDrawn, themeColour } from "./cards.js";

const FACETS_A_SIDE = 40;
const TILT = 0.62; // radians by which the eye is above the plane
const HEIGHT = 0.95; // of the highest loss, where the plane runs from -1 to 1

export function showLandscape(landscape) {
  if (!landscape) return fillCard("landscape");
  const { losses, count } = landscape;
  const known = losses.flat().filter((loss) => loss !== null);
  const [least, most] = [Math.min(...known), Math.max(...known)];
  const centre = (losses.length - 1) / 2;
  const canvas = element("canvas", {
    className: "surface",
    role: "img",
    ariaLabel: "loss landscape",
  });
  const ramp = element("span", { className: "ramp" });
  ramp.style.background = `linear-gradient(90deg, ${[0, 0.25, 0.5, 0.75, 1].map(heightColour)})`;
  const caption =
    `The loss of ${formatNumber(count)} training examples, along two random directions. At the ` +
    `dot, the trained weights, it is ${formatNumber(losses[centre][centre])}.`;
  fillCard(
    "landscape",
    heading("Loss landscape", "drag to turn"),
    canvas,
    element(
      "p",
      { className: "keys quiet" },
      formatNumber(least, 3),
      ramp,
      formatNumber(most, 3),
      least > 0 ? ", log scale" : "",
    ),
    element("p", { className: "quiet caption" }, caption),
  );

  const scaled = least > 0 ? Math.log : (loss) => loss;
  const span = scaled(most) - scaled(least) || 1;
  const heights = losses.map((row) =>
    row.map((loss) => (scaled(loss ?? most) - scaled(least)) / span),
  );
  let turn = 0.6;
  const draw = () => drawSurface(canvas, heights, turn);
  keepDrawn(canvas, draw);
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    turn -= event.movementX / 120;
    draw();
  };
}

function heightColour(height) {
  return `oklch(${0.42 + 0.48 * height} ${0.19 - 0.06 * height} ${275 + 175 * height})`;
}

// Between the measured points, the surface is interpolated. x and y run from -1 to 1.
function heightAt(heights, x, y) {
  const last = heights.length - 1;
  const [across, down] = [x, y].map((place) => ((place + 1) / 2) * last);
  const [column, row] = [across, down].map((place) => Math.min(Math.floor(place), last - 1));
  const mix = (a, b, share) => a + (b - a) * share;
  const along = (line) => mix(line[column], line[column + 1], across - column);
  return mix(along(heights[row]), along(heights[row + 1]), down - row);
}

function drawSurface(canvas, heights, turn) {
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  const zoom = Math.min(canvas.width / 2.9, canvas.height / 2.05);
  const project = (x, y) => {
    const height = heightAt(heights, x, y);
    const depth = x * Math.sin(turn) + y * Math.cos(turn);
    const right = x * Math.cos(turn) - y * Math.sin(turn);
    const up = depth * Math.sin(TILT) + (height - 0.78) * HEIGHT * Math.cos(TILT);
    return {
      left: canvas.width / 2 + zoom * right,
      top: canvas.height / 2 - zoom * up,
      depth,
      height,
    };
  };

  const facets = [];
  const place = (line) => (2 * line) / FACETS_A_SIDE - 1;
  for (let row = 0; row < FACETS_A_SIDE; row++) {
    for (let column = 0; column < FACETS_A_SIDE; column++) {
      const [x0, x1, y0, y1] = [column, column + 1, row, row + 1].map(place);
      facets.push([project(x0, y0), project(x1, y0), project(x1, y1), project(x0, y1)]);
    }
  }
  // The farthest first, so that nearer facets cover them.
  facets.sort((a, b) => b[0].depth - a[0].depth);
  context.lineWidth = 0.5 * devicePixelRatio;
  context.strokeStyle = "#00000022";
  for (const corners of facets) {
    context.beginPath();
    corners.forEach(({ left, top }) => context.lineTo(left, top));
    context.closePath();
    context.fillStyle = heightColour((corners[0].height + corners[2].height) / 2);
    context.fill();
    context.stroke();
  }

  const { left, top } = project(0, 0);
  context.beginPath();
  context.arc(left, top, 4.5 * devicePixelRatio, 0, 2 * Math.PI);
  context.fillStyle = themeColour("card");
  context.strokeStyle = themeColour("text");
  context.lineWidth = 2 * devicePixelRatio;
  context.fill();
  context.stroke();
}
