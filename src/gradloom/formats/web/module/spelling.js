// When two words in a table mean the same, and when a word means nothing.
//
// This file, quantities.js and dates.js follow the files of gradloom's data/tables, for a table
// of one row. Their lists of words come from there, as `task.vocabulary`.

const LONGEST_SHOWN = 40;
const PLAIN_DECIMAL = /^\+?(-?)0*(\d+)(?:[.,](\d*?)0*)?$/;

// One spelling for full-width letters, accents, spaces and, unless kept, letter case.
export function folded(word, keepCase = false) {
  const plain = word.normalize("NFKC").trim().replace(/\s+/g, " ");
  return keepCase ? plain : plain.toLowerCase();
}

// Unicode keeps each script's digits in one run from 0 to 9.
export function withAsciiDigits(text) {
  return text.replace(/(?![0-9])\p{Nd}/gu, (digit) => {
    let before = 0;
    while (/\p{Nd}/u.test(String.fromCodePoint(digit.codePointAt(0) - before - 1))) before++;
    return before % 10;
  });
}

// A user's word in a message.
export function shown(word) {
  const all = [...word];
  const short = all.length > LONGEST_SHOWN ? `${all.slice(0, LONGEST_SHOWN - 3).join("")}...` : word;
  return short.includes("'") ? `"${short}"` : `'${short}'`;
}

// An entry of a table from JSON, in which a word such as "constructor" must find nothing.
export function entryOf(table, word) {
  return Object.hasOwn(table, word) ? table[word] : undefined;
}

export function isMissing(task, word) {
  const key = keyOf(task, word);
  return key === "" || task.missing.includes(key.toLowerCase());
}

// In a column of numbers or dates, more words stand for a gap than among categories.
export function isNoQuantity(task, word) {
  return [task.vocabulary.no_quantity, task.missing].some((words) => words.includes(folded(word)));
}

// Where `word` stands among a column's `known` values, or -1.
export function positionAmong(task, word, known) {
  const key = keyOf(task, word);
  const keys = known.map((value) => keyOf(task, value));
  if (keys.includes(key)) return keys.lastIndexOf(key);
  if (isMissing(task, word)) return keys.indexOf("");

  const { truths } = task.vocabulary;
  const isTruth = (text) => Object.hasOwn(truths, folded(text));
  if (!isTruth(word) && !PLAIN_DECIMAL.test(key)) return -1;
  const meanings = known.map((value) => meaningOf(truths, value));
  const meaning = meaningOf(truths, word);
  const place = meanings.indexOf(meaning);
  if (place < 0 || place !== meanings.lastIndexOf(meaning)) return -1;
  // Letters stand for truths only where there is nothing else: F is not "no" beside M.
  const hasOnlyTruths = meanings.every((own) => ["", "0", "1"].includes(own));
  return hasOnlyTruths || !isTruth(known[place]) ? place : -1;
}

// Editors and phones curl quotes, which makes no other category.
function keyOf(task, word) {
  return folded(word, task.keep_case)
    .replace(/[\u2018\u2019]/g, "'")
    .replace(/[\u201c\u201d]/g, '"');
}

// What survives a trip through a spreadsheet: 007 is 7, 1,50 is 1.5, and WAHR is yes.
function meaningOf(truths, word) {
  const key = folded(word);
  const [, sign, whole, fraction] = PLAIN_DECIMAL.exec(key) ?? [];
  if (whole === undefined) return entryOf(truths, key) ?? key;
  return fraction ? `${sign}${whole}.${fraction}` : `${sign}${whole}`;
}
