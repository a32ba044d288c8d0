// A language model with one token for each character.

import { classAnswer, likeliest, softmax } from "./answers.js";

export const characters = {
  // The plan takes a window of the full context, and the position whose logits are wanted. The
  // padding follows the text, where a causal model cannot see it.
  inputs({ labels, context }, text) {
    if (typeof text !== "string" || text === "") {
      throw new Error("The prompt is empty. Give some text to continue; a space will do.");
    }
    const recent = [...text].map((character) => tokenOf(labels, character)).slice(-context);
    const tokens = new Int32Array(context);
    tokens.set(recent);
    return [tokens, [recent.length - 1]];
  },

  answer: classAnswer,
};

function tokenOf(labels, character) {
  const token = labels.indexOf(character);
  if (token < 0) {
    throw new Error(
      `The character ${JSON.stringify(character)} is not among the ${labels.length} that the ` +
        "model was trained on. Remove it.",
    );
  }
  return token;
}

export function sampleToken(logits, temperature) {
  if (temperature === 0) return likeliest(logits);
  let rest = Math.random();
  const token = softmax(logits, temperature).findIndex((share) => (rest -= share) < 0);
  return token < 0 ? likeliest(logits) : token; // rounding may leave the shares short of 1
}
