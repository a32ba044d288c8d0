// The page that tries an exported model.

import { load } from "../module/gradloom.js";
import { byId, bytesOfBase64, formatNumber } from "./elements.js";
import { numbersForm, pictureForm, promptForm } from "./forms.js";
import { showProblem } from "./results.js";
import { tableForm } from "./table_form.js";

const FORMS_BY_KIND = {
  numbers: numbersForm,
  pictures: pictureForm,
  tables: tableForm,
  characters: promptForm,
};

async function start() {
  const description = JSON.parse(byId("description").textContent);
  const inline = byId("weights"); // a large model's are only in weights.bin
  const weights = inline && bytesOfBase64(inline.textContent).buffer;
  inline?.remove();
  const model = await load(weights ? { description, weights } : ".");
  globalThis.model = model; // for trying it in the browser's console

  byId("about").textContent = `${formatNumber(description.parameters)} parameters, on WebGPU`;
  byId("main").hidden = false;
  byId("question").onsubmit = (event) => event.preventDefault();
  FORMS_BY_KIND[model.task.kind](model, byId("question"));
}

start().catch((error) => {
  byId("about").textContent = "The model could not start.";
  showProblem(error);
});
