// A table's row as the model takes it: the features of each column, side by side.

import { classAnswer } from "./answers.js";

const DAY = 86_400_000; // milliseconds
const MOST_WORDS = 256;
const DECIMAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const ISO_DATE = /^(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d(?::\d\d(?:\.\d+)?)?)Z?)?$/i;
// One CJK character, a run of other letters and digits, or any other single character.
const WORD = /[\u3040-\u30ff\u3400-\u9fff]|(?:(?![\u3040-\u30ff\u3400-\u9fff])[\p{L}\p{N}_])+|\S/gu;

export const tables = {
  // `row` has a value under each column's name. null and "" mean that it is not known.
  inputs(task, row) {
    const features = task.columns.flatMap((column) => {
      if (!Object.hasOwn(Object(row), column.name)) {
        throw new Error(`The row lacks "${column.name}". Give null where a value is not known.`);
      }
      return FEATURES_BY_TYPE[column.type](column, keyOf(task, row[column.name]), task);
    });
    return [features];
  },

  answer(task, outputs) {
    const { target } = task;
    if (target.type === "classes") return classAnswer(task, outputs);
    return { prediction: outputs[0] * target.deviation + target.mean };
  },
};

// A cell in the one spelling under which it is looked up, or "" if it has no value.
function keyOf(task, cell) {
  if (cell === null || cell === undefined || Number.isNaN(cell)) return "";
  const text = cell instanceof Date ? cell.toISOString() : String(cell);
  const key = text.normalize("NFKC").trim().replace(/\s+/g, " ");
  if (task.missing.includes(key.toLowerCase())) return "";
  return task.keep_case ? key : key.toLowerCase();
}

// Editors and phones curl quotes, which makes no other category.
function straightened(key) {
  return key.replace(/[\u2018\u2019]/g, "'").replace(/[\u201c\u201d]/g, '"');
}

const FEATURES_BY_TYPE = {
  number(column, key) {
    const digits = key.toLowerCase().replace(column.unit.toLowerCase(), "").trim();
    if (key !== "" && !DECIMAL.test(digits)) {
      throw new Error(`"${column.name}" is a number such as 1234.5, but got "${key}".`);
    }
    return scaledFeatures(column.scale, key === "" ? null : Number(digits));
  },

  date(column, key) {
    const days = key === "" ? null : daysOf(column, key);
    const turns = column.periods.flatMap((period) => {
      const angle = (2 * Math.PI * days) / period;
      return days === null ? [0, 0] : [Math.sin(angle), Math.cos(angle)];
    });
    return [...scaledFeatures(column.scale, days), ...turns];
  },

  // A value that training never saw sets no feature.
  category(column, given, task) {
    const key = straightened(given);
    const keys = column.values.map((value) => straightened(keyOf(task, value)));
    const isSameNumber = (own) => DECIMAL.test(own) && DECIMAL.test(key) && +own === +key;
    const place = keys.includes(key)
      ? keys.indexOf(key)
      : (column.truths[key.toLowerCase()] ?? keys.findIndex(isSameNumber));
    return keys.map((_, at) => Number(at === place));
  },

  text(column, key) {
    const words = (key.toLowerCase().match(WORD) ?? []).slice(0, MOST_WORDS);
    const pairs = words.slice(1).map((word, at) => `${words[at]} ${word}`);
    const terms = new Set([...words, ...pairs, ...words.flatMap(piecesOf)]);
    const weights = column.terms.map((term, at) => (terms.has(term) ? column.weights[at] : 0));
    const length = Math.sqrt(weights.reduce((sum, weight) => sum + weight * weight, 0));
    return weights.map((weight) => weight / (length || 1));
  },
};

// Each run of four characters in a word with its ends marked: "cats" has "~<cat", "~cats", "~ats>".
function piecesOf(word) {
  const marked = [...`<${word}>`];
  if (marked.length < 5 || marked.length > 32) return [];
  return marked.slice(3).map((_, at) => `~${marked.slice(at, at + 4).join("")}`);
}

function scaledFeatures({ fill, low, high, mean, deviation, tail, flags_missing }, value) {
  const x = Math.min(Math.max(value ?? fill, low), high);
  const features = [(x - mean) / deviation];
  if (tail)
    features.push((Math.asinh((x - tail.centre) / tail.width) - tail.mean) / tail.deviation);
  if (flags_missing) features.push(Number(value === null));
  return features;
}

// Days since 1970, by the clock as it is written. That of a Date is UTC.
function daysOf(column, key) {
  const [, day, clock] = ISO_DATE.exec(key) ?? [];
  const moment = new Date(`${day}T${clock ?? "00:00"}Z`);
  // Date would turn 30 February into a day in March.
  if (!day || !moment.toJSON()?.startsWith(day)) {
    throw new Error(`"${column.name}" is a date such as 2024-12-31, but got "${key}".`);
  }
  return moment.getTime() / DAY;
}
