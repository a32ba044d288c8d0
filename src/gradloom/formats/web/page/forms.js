// The forms for pictures, text and numbers. Each fills `form`, and answers as soon as it can.

import { pixelsOf } from "../module/pictures.js";
import { byId, element, formatNumber, labelled, pictureCanvas } from "./elements.js";
import { showAnswerOf, showHint, showProblem } from "./results.js";

export function pictureForm(model, form) {
  const [height, width] = model.task.shape;
  const chooser = element("input", { type: "file", accept: "image/*" });
  const preview = element("div", { className: "preview" });
  const invitation = element(
    "span",
    {},
    element("b", {}, "Drop a picture here"),
    "or paste one, or click to choose",
  );
  const zone = element("label", { className: "drop" }, chooser, preview, invitation);
  form.append(element("h2", {}, "A picture"), zone);
  showHint("The answer comes as soon as there is a picture.");

  const take = (file) => {
    if (!file) return;
    showAnswerOf(model.task, async () => {
      preview.replaceChildren();
      const [answer, pixels] = await Promise.all([
        model.predict(file),
        pixelsOf(file, model.task.shape, model.task.value_ranges),
      ]);
      const original = element("img", { src: URL.createObjectURL(file), alt: file.name });
      original.onload = () => URL.revokeObjectURL(original.src);
      preview.replaceChildren(
        captioned(original, file.name),
        captioned(pictureCanvas(pixels, model.task.shape), `Seen as ${width} × ${height}`),
      );
      return answer;
    });
  };
  chooser.onchange = () => take(chooser.files[0]);
  document.addEventListener("paste", (event) => take(event.clipboardData.files[0]));
  // The whole page takes a drop, because one that missed the zone would leave the page.
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      event.preventDefault();
      zone.classList.toggle("active", name === "dragover");
      if (name === "drop") take(event.dataTransfer.files[0]);
    });
  }
}

function captioned(picture, text) {
  return element(
    "figure",
    {},
    picture,
    element("figcaption", { className: "quiet clipped" }, text),
  );
}

export function promptForm(model, form) {
  const prompt = element("textarea", { rows: 5, spellcheck: false });
  const length = element("input", { type: "number", min: 1, value: 200, required: true });
  const temperature = element("input", {
    type: "number",
    min: 0,
    step: "any",
    value: 0.8,
    required: true,
  });
  const button = element("button", {}, "Write");
  const fields = [
    labelled("Text to continue", prompt, "whole"),
    labelled("Characters", length),
    labelled("Temperature", temperature),
  ];
  form.append(
    element("h2", {}, "A prompt"),
    element("div", { className: "fields" }, ...fields),
    button,
  );
  byId("answer-title").textContent = "Continuation";
  showHint("The model writes on from your prompt, one character at a time.");

  let isWriting = false;
  let isStopped = false;
  const write = async () => {
    const text = prompt.value || model.task.labels[0];
    const written = element("span", { id: "prediction-text" });
    byId("answer").replaceChildren(
      element("pre", { className: "prose" }, element("b", {}, text), written),
    );
    const options = { maxTokens: length.valueAsNumber, temperature: temperature.valueAsNumber };
    const began = performance.now();
    let count = 0;
    for await (const character of model.generate(text, options)) {
      written.textContent += character;
      const speed = (1000 * ++count) / (performance.now() - began);
      byId("timing").textContent = `${formatNumber(speed, 2)} characters/s`;
      if (isStopped) break;
    }
  };
  form.addEventListener("submit", async () => {
    isStopped = isWriting;
    if (isWriting) return;
    isWriting = true;
    button.textContent = "Stop";
    showProblem(null);
    await write().catch(showProblem);
    isWriting = false;
    button.textContent = "Write";
  });
}

export function numbersForm(model, form) {
  const { shapes } = model.task;
  const boxes = shapes.map((shape) => {
    const zeros = Array(shape.reduce((a, b) => a * b, 1)).fill(0);
    return element("textarea", { rows: 6, value: zeros.join(", "), spellcheck: false });
  });
  const fields = boxes.map((box, at) =>
    labelled(`Numbers of shape [${shapes[at].join(", ")}]`, box, "whole"),
  );
  form.append(element("h2", {}, "Input"), element("div", { className: "fields" }, ...fields));
  byId("answer-title").textContent = "Output";

  const numbersIn = (box) => (box.value.match(/[^\s,;[\]]+/g) ?? []).map(Number);
  form.oninput = () => showAnswerOf(model.task, () => model.predict(...boxes.map(numbersIn)));
  form.oninput();
}
