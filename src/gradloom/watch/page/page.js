// The page of a run. A report holds its sections; a live page gets each one when it changes.

import { byId, element } from "../../formats/web/page/elements.js";
import { showCurves } from "./curves.js";
import { showFindings } from "./findings.js";
import { showLandscape } from "./landscape.js";
import { showLayers } from "./layers.js";
import { showRun, showState } from "./run.js";

const VIEWS = {
  run: showRun,
  curves: showCurves,
  layers: showLayers,
  findings: showFindings,
  landscape: showLandscape,
  conclusion: () => {},
  notes: (notes) => byId("notes").replaceChildren(...notes.map((text) => element("p", {}, text))),
};

function show(sections) {
  for (const [name, section] of Object.entries(sections)) VIEWS[name](section);
}

function listen() {
  const events = new EventSource("events");
  let unseen = {};
  let isOver = false;
  // A tab in the background gets no frames, so it draws nothing until it is looked at.
  const draw = () => {
    show(unseen);
    unseen = {};
  };
  events.onmessage = ({ data }) => {
    if (Object.keys(unseen).length === 0) requestAnimationFrame(draw);
    const sections = JSON.parse(data);
    Object.assign(unseen, sections);
    isOver = sections.run?.is_over ?? isOver;
  };
  events.onerror = () => {
    if (isOver) events.close();
    else requestAnimationFrame(() => showState("disconnected"));
  };
}

if (byId("sections")) show(JSON.parse(byId("sections").textContent));
else listen();
