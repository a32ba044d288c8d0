// A table's row as the model takes it: the features of each column, side by side.

import { classAnswer } from "./answers.js";
import { readDate } from "./dates.js";
import { readNumber } from "./quantities.js";
import { folded, isMissing, positionAmong, shown } from "./spelling.js";

const MOST_WORDS = 256;
// One CJK character, a run of other letters and digits, or any other single character.
const WORD = /[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])[\p{L}\p{N}_])+|\S/gu;

export const tables = {
  // `row` has a value under each column's name. null and "" mean that it is not known.
  //
  // `notes` say what was assumed or is doubtful, each as { column, text }. A row that cannot be
  // read throws an Error whose own `notes` has those, and each refusal marked `isRefusal`.
  inputsAndNotes(task, row) {
    const notes = [];
    const cells = cellsOf(task, row, notes);
    const features = task.columns.flatMap((column, at) => {
      try {
        return FEATURES_BY_TYPE[column.type](task, column, cells[at]);
      } catch (error) {
        notes.push({ column: column.name, text: error.message, isRefusal: true });
        return [];
      }
    });
    const refusals = notes.filter((note) => note.isRefusal).map((note) => note.text);
    if (refusals.length) throw Object.assign(new Error(refusals.join("\n")), { notes });
    return { inputs: [features], notes };
  },

  // Several targets give `targets`, with each one's answer under its name.
  answer(task, outputs) {
    const { target } = task;
    if (target.type === "classes") return classAnswer(task, outputs);
    if (target.type === "number") return numberAnswer(task, target, outputs[0]);
    const rest = Array.from(outputs);
    const answers = target.parts.map((part) => {
      if (part.type === "number") return numberAnswer(task, part, rest.shift());
      // A class's output is twice its probability, as in data/tables/several_targets.py.
      const logits = rest.splice(0, part.labels.length).map((x) => Math.log(Math.max(x / 2, 1e-3)));
      return classAnswer(part, logits);
    });
    return {
      prediction: answers.map((answer) => answer.prediction),
      targets: Object.fromEntries(target.parts.map(({ name }, at) => [name, answers[at]])),
    };
  },
};

// The number in the table's units, and its 90% prediction interval if the model has one.
function numberAnswer(task, target, output) {
  const prediction = output * target.deviation + target.mean;
  const reach = task.intervals?.find(({ name }) => name === target.name);
  if (!reach) return { prediction };
  const least = reach.is_never_negative ? Math.min(prediction, 0) : -Infinity;
  const low = Math.max(prediction - interpolated(prediction, reach.points, reach.below), least);
  const high = prediction + interpolated(prediction, reach.points, reach.above);
  return { prediction, interval: [low, high] };
}

// Linear between the rising `points`, and constant outside them.
function interpolated(x, points, values) {
  const next = points.findIndex((point) => point > x);
  if (next <= 0) return values.at(next);
  const share = (x - points[next - 1]) / (points[next] - points[next - 1]);
  return values[next - 1] + share * (values[next] - values[next - 1]);
}

// For each column: the `word` in its cell, the `number` if the value was one, all words of the
// row, which may settle how this one is written, and ways to remark on the cell or refuse it.
function cellsOf(task, row, notes) {
  const values = task.columns.map(({ name }) => {
    if (Object.hasOwn(Object(row), name)) return row[name];
    throw new Error(`The row lacks "${name}". Give null where a value is not known.`);
  });
  const rowWords = values.filter((value) => typeof value === "string").map(wordOf);
  return task.columns.map(({ name }, at) => {
    const word = wordOf(values[at]);
    const quoted = `${word ? shown(word) : "an empty cell"} in column ${shown(name)}`;
    return {
      word,
      number: Number.isFinite(values[at]) ? values[at] : undefined,
      rowWords,
      quoted,
      note: (text) => notes.push({ column: name, text }),
      refuseAs(kind) {
        throw new Error(
          `${quoted} is not a ${kind}, but the model was trained on ${kind}s there. Correct it, ` +
            "or leave the cell empty.",
        );
      },
    };
  });
}

function wordOf(value) {
  if (value === null || value === undefined || Number.isNaN(value)) return "";
  return value instanceof Date ? (value.toJSON() ?? "Invalid Date") : String(value).trim();
}

const FEATURES_BY_TYPE = {
  number: (task, column, cell) => scaledFeatures(column, cell, readNumber(task, column, cell)),

  date(task, column, cell) {
    const days = readDate(task, column, cell);
    const turns = column.periods.flatMap((period) => {
      const angle = (2 * Math.PI * days) / period;
      return days === null ? [0, 0] : [Math.sin(angle), Math.cos(angle)];
    });
    return [...scaledFeatures(column, cell, days), ...turns];
  },

  // A value that training never saw sets no feature.
  category(task, { values }, cell) {
    const place = positionAmong(task, cell.word, values);
    if (place < 0) {
      cell.note(`The model does not know ${cell.quoted}, and predicts from the other columns there.`);
    }
    return values.map((_, at) => Number(at === place));
  },

  text(task, column, cell) {
    const text = isMissing(task, cell.word) ? "" : folded(cell.word);
    const words = (text.match(WORD) ?? []).slice(0, MOST_WORDS);
    const pairs = words.slice(1).map((word, at) => `${words[at]} ${word}`);
    const terms = new Set([...words, ...pairs, ...words.flatMap(piecesOf)]);
    const weights = column.terms.map((term, at) => (terms.has(term) ? column.weights[at] : 0));
    const length = Math.sqrt(weights.reduce((sum, weight) => sum + weight * weight, 0));
    if (length === 0) cell.note(`The model knows no word of ${cell.quoted}.`);
    return weights.map((weight) => weight / (length || 1));
  },
};

// Each run of four characters in a word with its ends marked: "cats" has "~<cat", "~cats", "~ats>".
function piecesOf(word) {
  const marked = [...`<${word}>`];
  if (marked.length < 5 || marked.length > 32) return [];
  return marked.slice(3).map((_, at) => `~${marked.slice(at, at + 4).join("")}`);
}

function scaledFeatures({ name, scale }, cell, value) {
  const { fill, low, high, mean, deviation, tail } = scale;
  if (value === null) {
    cell.note(`The column ${shown(name)} is empty, so typical values fill it.`);
  } else if (value < low || value > high) {
    cell.note(
      `${cell.quoted} is far outside what the model was trained on, so the prediction there is ` +
        "doubtful.",
    );
  }
  const x = value === null ? fill : Math.min(Math.max(value, low), high);
  const features = [(x - mean) / deviation];
  if (tail)
    features.push((Math.asinh((x - tail.centre) / tail.width) - tail.mean) / tail.deviation);
  if (scale.flags_missing) features.push(Number(value === null));
  return features;
}
