// Numbers as people write them: 1,234.5 and 1.234,5; $12, 12 %, 12 kg; (12) and 12-.

import { entryOf, folded, isNoQuantity, shown, withAsciiDigits } from "./spelling.js";

const LARGEST_QUANTITY = 1e100;
const LONGEST_NUMBER = 64; // characters

// The number in a cell, or null for a gap. tables.js says what a cell has.
export function readNumber(task, column, cell) {
  const written = cell.number === undefined ? parseCell(task, column, cell) : typed(cell.number);
  if (!written) return isNoQuantity(task, cell.word) ? null : cell.refuseAs("number");
  const mark = provenMark(written) ?? chooseMark(task, column, cell, written);
  const value = written.values[mark];
  const isSentinel = (word) => {
    const sentinel = parseNumber(task, word); // such as -999
    return sentinel?.values[provenMark(sentinel) ?? mark] === value;
  };
  requireUnit(task, column, cell, written.unit);
  if (task.missing.some(isSentinel) || Math.abs(value) > LARGEST_QUANTITY) return null;
  return matchPercentage(column, cell, value, written.unit);
}

// Limits such as <1.0, and multipliers such as 489K, count only where training met them.
function parseCell(task, { notations = [] }, { word }) {
  const { multipliers } = task.vocabulary;
  const whole = withAsciiDigits(folded(word));
  const limit = notations.includes("limits") && /^([<>\u2264\u2265])=? ?(.+)$/.exec(whole);
  const text = limit ? limit[2] : whole;
  const multiplied = new RegExp(String.raw`^(.*\d) ?(${Object.keys(multipliers).join("|")})$`);
  const parts = notations.includes("multipliers") && multiplied.exec(text);
  const written = parseNumber(task, parts ? parts[1] : limit ? text : word);
  for (const [mark, value] of Object.entries(written?.values ?? {})) {
    const isHalved = limit && "<\u2264".includes(limit[1]) && value > 0;
    written.values[mark] = (value * (parts ? multipliers[parts[2]] : 1)) / (isHalved ? 2 : 1);
  }
  return written;
}

function typed(number) {
  return { values: { ".": number, ",": number }, unit: "" };
}

// The word's unit, and its value under each decimal mark: NaN where that mark cannot be meant.
function parseNumber({ vocabulary }, word) {
  if (word.length > LONGEST_NUMBER) return null;
  const text = withAsciiDigits(folded(word))
    .replace(/[\u2212\u2013]/g, "-")
    .replaceAll("\u2019", "'");
  const isBracketed = text.startsWith("(") && text.endsWith(")");
  const parts = writtenNumber(vocabulary).exec(isBracketed ? text.slice(1, -1) : text)?.groups;
  if (!parts || Boolean(parts.open) !== Boolean(parts.close)) return null;
  const { before, digits, exponent = "", after } = parts;
  const signs = [parts.sign, parts.inner, parts.last, parts.open, isBracketed].filter(Boolean);
  if (signs.length > 1 || (before && after)) return null;

  const sign = signs.length && signs[0] !== "+" ? -1 : 1;
  const valueWith = (mark, other) => {
    const [, whole, , fraction = ""] = groupedDigits(mark, other).exec(digits) ?? [];
    if (whole === undefined) return NaN;
    return sign * Number(`${whole.replace(/\D/g, "")}.${fraction}${exponent}`);
  };
  const values = { ".": valueWith(".", ","), ",": valueWith(",", ".") };
  // Nobody groups digits before an exponent.
  if (exponent && isAmbiguous(values)) values[digits.includes(".") ? "," : "."] = NaN;
  if (Object.values(values).every(Number.isNaN)) return null;
  const unit = before ?? after ?? "";
  return { values, unit: entryOf(vocabulary.same_currency, unit) ?? unit };
}

function writtenNumber({ currency }) {
  const pieces = [
    String.raw`^'?(?<sign>[+\-])? ?(?<before>${currency}|%)? ?(?<open>\()?(?<inner>[+\-])?`,
    String.raw`(?<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]??)(?<exponent>e[+\-]?\d+)?(?<last>-)?`,
    String.raw`(?<close>\))? ?(?<after>${currency}|[%\u2030]|(?:/?\p{L}|\u00b0){1,8}[23]?)?$`,
  ];
  return new RegExp(pieces.join(""), "u");
}

// Groups of three, or in India of two before the last. All have the same separator.
function groupedDigits(mark, other) {
  const inThrees = String.raw`[1-9]\d{0,2}([${other} '])(?:\d{3}\2)*\d{3}`;
  const inTwos = String.raw`[1-9]\d?(?:,\d\d)+,\d{3}`;
  return new RegExp(String.raw`^(\d*|${inThrees}|${inTwos})(?:[${mark}](\d*))?$`);
}

function isAmbiguous(values) {
  return Math.abs(values["."] - values[","]) > 0;
}

function provenMark({ values }) {
  return Number.isNaN(values[","]) ? "." : Number.isNaN(values["."]) ? "," : null;
}

// For a number like 1,234: from the rest of the row, or the size of the numbers in training.
function chooseMark(task, column, cell, { values, unit }) {
  if (!isAmbiguous(values)) return ".";
  const others = cell.rowWords.map((word) => parseNumber(task, word)).filter(Boolean);
  const elsewhere = new Set(others.map(provenMark).filter(Boolean));
  if (!cell.word.includes(",") && !elsewhere.has(",")) return ".";
  if (elsewhere.size === 1) return [...elsewhere][0];
  const likely = [".", ","].find((mark) => distanceFromTypical(column, values[mark]) < 1);
  if (likely) return likely;
  if (["$", "\u00a3", "\u00a5"].includes(unit) && elsewhere.size === 0) return ".";
  throw new Error(
    `${cell.quoted} could be ${values["."]} or ${values[","]}. Write it without a separator ` +
      "for thousands, or with one more decimal.",
  );
}

// In orders of magnitude.
function distanceFromTypical({ typical }, value) {
  return value === 0 ? 0 : Math.abs(Math.log10(Math.abs(value) / typical));
}

function requireUnit({ vocabulary }, column, cell, unit) {
  if (unit === "" || unit === column.unit) return;
  const trained = `the model was trained on ${column.unit ? shown(column.unit) : "bare numbers"}`;
  const currency = new RegExp(`^(?:${vocabulary.currency})$`, "u");
  if (currency.test(unit) && currency.test(column.unit)) {
    cell.note(`${cell.quoted} is not converted, though ${trained}.`);
  } else if (column.unit || entryOf(vocabulary.multipliers, unit)) {
    throw new Error(`${cell.quoted} has the unit ${shown(unit)}, but ${trained}. Convert it.`);
  }
}

// 12% is 12. But a spreadsheet keeps it as 0.12, and may drop the sign from either.
function matchPercentage(column, cell, value, unit) {
  const factor = column.unit === "%" ? (unit ? 1 : 100) : unit === "%" ? 0.01 : 1;
  if (distanceFromTypical(column, value * factor) >= distanceFromTypical(column, value)) {
    return value;
  }
  const reading = factor > 1 ? "0.12 as 12%" : "12% as 0.12";
  cell.note(`Read ${reading} in the column ${shown(column.name)}, to fit its range.`);
  return value * factor;
}
