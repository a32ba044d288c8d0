// From a model's outputs to an answer.

export function softmax(logits, temperature = 1) {
  const largest = logits[likeliest(logits)];
  const weights = Array.from(logits, (logit) => Math.exp((logit - largest) / temperature));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

export function likeliest(logits) {
  const best = logits.reduce((found, logit, at) => (logit > logits[found] ? at : found), 0);
  if (logits.some(Number.isNaN) || !Number.isFinite(logits[best])) {
    throw new Error("The model's outputs are not finite. Its training probably diverged.");
  }
  return best;
}

export function classAnswer(task, outputs) {
  const probabilities = task.ends_in_softmax ? Array.from(outputs) : softmax(outputs);
  return { prediction: task.labels[likeliest(outputs)], probabilities };
}
