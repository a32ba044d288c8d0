// Runs a model that gradloom exported, on WebGPU, with no dependencies.
//
//   import { load } from "./gradloom.js";
//   const model = await load();
//   const { prediction } = await model.predict(input);

import { Runtime } from "./runtime.js";
import { numbers } from "./numbers.js";
import { pictures } from "./pictures.js";
import { tables } from "./tables.js";
import { characters, sampleToken } from "./text.js";

const FORMAT_VERSION = 1;

const STEPS_BY_KIND = { numbers, pictures, tables, characters };

class Model {
  #runtime;

  constructor(task, runtime) {
    // What the model takes and gives: its kind, and its columns, shape or labels.
    this.task = task;
    this.#runtime = runtime;
  }

  // The answer for one example: { prediction, outputs, notes }, and for classes also the
  // probabilities, in the order of task.labels. A table's number also has its interval.
  async predict(...example) {
    const steps = STEPS_BY_KIND[this.task.kind];
    const { inputs, notes = [] } = steps.inputsAndNotes?.(this.task, ...example) ?? {
      inputs: await steps.inputs(this.task, ...example),
    };
    const outputs = await this.#runtime.run(inputs);
    return { ...steps.answer(this.task, outputs), outputs, notes };
  }

  // The characters that follow the prompt, one at a time. A temperature of 0 takes the likeliest.
  async *generate(prompt, { maxTokens = 200, temperature = 1 } = {}) {
    if (this.task.kind !== "characters") {
      throw new Error(`generate needs a language model, but this is for ${this.task.kind}.`);
    }
    if (!(temperature >= 0 && temperature < Infinity)) {
      throw new Error(`temperature is a number from 0 up, but got ${temperature}.`);
    }
    let text = prompt;
    for (let count = 0; count < maxTokens; count++) {
      const { outputs } = await this.predict(text);
      const character = this.task.labels[sampleToken(outputs, temperature)];
      text = [...text, character].slice(-this.task.context).join("");
      yield character;
    }
  }

  // Gives the GPU's memory back.
  dispose() {
    this.#runtime.dispose();
  }
}

// `source` is the address of an exported folder, by default the one that holds this file. Or it is
// { description, weights }: the parsed model.json, and weights.bin as an ArrayBuffer.
export async function load(source = new URL(".", import.meta.url)) {
  const { description, weights } = source.description ? source : await fetchFolder(source);
  if (description.gradloom_web !== FORMAT_VERSION) {
    throw new Error("This model.json is not for this gradloom.js. Use the two from one export.");
  }
  const expected = description.plan.weights.reduce((total, page) => total + page.bytes, 0);
  if (weights.byteLength !== expected) {
    throw new Error(
      `weights.bin has ${weights.byteLength} bytes, but the model needs ${expected}. ` +
        "Copy the whole exported folder again.",
    );
  }
  return new Model(description.task, await Runtime.start(description.plan, weights));
}

let ownModel;

// The answer of the model beside this file, which is loaded on the first call.
export async function predict(...example) {
  ownModel ??= load().catch((error) => {
    ownModel = undefined; // so that the next call tries again
    throw error;
  });
  return (await ownModel).predict(...example);
}

async function fetchFolder(folder) {
  const get = async (name) => {
    const address = `${String(folder).replace(/\/$/, "") || "."}/${name}`;
    const response = await fetch(address).catch(() => null);
    if (!response?.ok) {
      throw new Error(
        `Could not fetch ${address}. The folder has to come from a web server: in it, run ` +
          "python -m http.server --bind 127.0.0.1, and open the address that it prints.",
      );
    }
    return response;
  };
  const [description, weights] = await Promise.all([get("model.json"), get("weights.bin")]);
  return { description: await description.json(), weights: await weights.arrayBuffer() };
}
