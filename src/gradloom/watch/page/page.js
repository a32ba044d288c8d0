// The page of a run. A report holds its sections; a live page gets each one when it changes.

import { byId, element } from "../../formats/web/page/elements.js";
import { showColumns } from "./columns.js";
import { showCurves } from "./curves.js";
import { showFindings } from "./findings.js";
import { showLandscape } from "./landscape.js";
import { showLayers } from "./layers.js";
import { sectionsBeforeReload, surviveReloads } from "./reloading.js";
import { showRun, showState } from "./run.js";

const VIEWS = {
  columns: showColumns,
  curves: showCurves,
  layers: showLayers,
  findings: showFindings,
  landscape: showLandscape,
  notes: (notes) => byId("notes").replaceChildren(...notes.map((text) => element("p", {}, text))),
};

// The headline draws on several sections, and every other view on its own alone.
function show(sections, changedNames) {
  if (sections.run) showRun(sections);
  for (const name of changedNames) VIEWS[name]?.(sections[name]);
}

function listen() {
  const events = new EventSource("events");
  const sections = {};
  const unseen = new Set();
  let isConnected = false;
  // A tab in the background gets no frames, so it draws nothing until it is looked at.
  const draw = () => {
    show(sections, unseen);
    unseen.clear();
    if (!isConnected && !sections.run?.is_over) showState("disconnected");
  };
  const take = (changed) => {
    Object.assign(sections, changed);
    if (unseen.size === 0) requestAnimationFrame(draw);
    Object.keys(changed).forEach((name) => unseen.add(name));
  };
  events.onmessage = ({ data }) => {
    isConnected = true;
    take(JSON.parse(data));
  };
  events.onerror = () => {
    isConnected = false;
    take(sections.run ? {} : sectionsBeforeReload());
    if (sections.run?.is_over) events.close();
  };
  surviveReloads(() => (sections.run ? sections : sectionsBeforeReload()));
}

if (byId("sections")) {
  const sections = JSON.parse(byId("sections").textContent);
  show(sections, Object.keys(sections));
  if (!sections.run) byId("state").remove(); // the page of `gradloom explain` has no run
} else {
  listen();
}
