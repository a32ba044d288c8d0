// A model of plain numbers, which may have a scaling on either side, or labels.

import { classAnswer } from "./answers.js";
import { flatNumbers } from "./runtime.js";

export const numbers = {
  inputs({ scaling }, ...given) {
    if (!scaling) return given;
    // A scaling has a mean and a deviation for each position along the last axis.
    const { mean, std } = scaling;
    const scaled = (x, at) => (x - mean[at % mean.length]) / std[at % std.length];
    return given.map((values) => flatNumbers(values).map(scaled));
  },

  answer(task, outputs) {
    if (task.labels) return classAnswer(task, outputs);
    const scaling = task.target_scaling;
    if (!scaling) return { prediction: outputs };
    const values = Array.from(outputs, (x, at) => x * scaling.std[at] + scaling.mean[at]);
    return { prediction: values.length === 1 ? values[0] : values };
  },
};
