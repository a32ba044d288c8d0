// Dates and times as people write them, read as days since 1970.

import { entryOf, folded, isNoQuantity, withAsciiDigits } from "./spelling.js";

export const MILLISECONDS_A_DAY = 86_400_000;
const SPREADSHEET_DAY_OF_EPOCH = 25569;
const LONGEST_DATE = 60; // characters

const ISO_MOMENT =
  /^(\d{4})-(\d\d)-(\d\d)(?:.([01]\d|2[0-3])(?:(:?)([0-5]\d)(?:\5([0-5]\d(?:[.,]\d+)?))?)?(?:Z|([+-])(\d\d):?(\d\d)?)?)?$/;
const CLOCK =
  /(?:^|[ t])(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?(?:z|utc|gmt)?(?:([+-])(\d\d):?(\d\d)?)?$/;
const THREE_NUMBERS = /^(\d{1,4})([-/.]) ?(\d\d?)\2 ?(\d{1,4})\.?$/;
const YEAR_FIRST = /^(\d{4})[-/\u5e74] ?(\d\d?)(?:\u6708(?: ?(\d\d?)\u65e5)?)?$/;
const COMPACT_DATE = /^((?:19|20)\d\d)(\d\d)(\d\d)$/;
const MONTH_FIRST = /^(\d\d?)\/(\d{4})$/;
const QUARTER = /^(?:(\d{4})[-/ ]?q([1-4])|q([1-4])[-/ ]?(\d{4}))$/;
const ISO_WEEK = /^(\d{4})[- ]?w(\d\d?)(?:-([1-7]))?$/;
const MONTH_AND_SHORT_YEAR = /^(\p{L}+)(?:-| ?')(\d\d)$/u;
const FILLER_WORDS =
  /^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|(?<=\d)(st|nd|rd|th|er)\b|\b(of|de|at)\b/g;

// The days in a cell, or null for a gap. tables.js says what a cell has.
export function readDate(task, column, cell) {
  const readings = parseDate(task, cell.word);
  if ("any" in readings) return readings.any;
  if (Object.keys(readings).length) return readings[chooseOrder(task, column, cell, readings)];
  if (isNoQuantity(task, cell.word)) return null;
  // A date that lost its format is a count of days. Five digits reach from 1927 to 2173.
  if (!/^\d{5}([.,]\d+)?$/.test(cell.word)) cell.refuseAs("date");
  return Number(cell.word.replace(",", ".")) - SPREADSHEET_DAY_OF_EPOCH;
}

// The days that `word` stands for, under each order that it can have: dmy, mdy, ymd, or any.
function parseDate(task, word) {
  const iso = ISO_MOMENT.exec(word);
  const isoDay = iso ? dayOf(iso.slice(1, 4)) : NaN;
  if (!Number.isNaN(isoDay)) {
    return { any: isoDay + timeOfDay([iso[4], iso[6], iso[7], undefined, ...iso.slice(8)]) };
  }
  if (word.length > LONGEST_DATE) return {};
  const text = withAsciiDigits(folded(word));
  const clock = CLOCK.exec(text);
  const time = clock ? timeOfDay(clock.slice(1)) : 0;
  const date = clock ? text.slice(0, clock.index).replace(/[, ]+$/, "") : text;
  if (clock && date === "") return { any: time };
  const readings = Object.entries(calendarDates(task, date))
    .map(([order, parts]) => [order, dayOf(parts) + time])
    .filter(([, days]) => !Number.isNaN(days));
  return Object.fromEntries(readings);
}

// NaN for a day that does not exist, which Date would turn into one of the next month.
function dayOf(parts) {
  const [year, month, day] = parts.map(Number);
  const moment = new Date(0);
  moment.setUTCFullYear(year, month - 1, day);
  const exists = year >= 1 && moment.getUTCMonth() === month - 1 && moment.getUTCDate() === day;
  return exists ? moment.getTime() / MILLISECONDS_A_DAY : NaN;
}

// As a share of a day, in UTC.
function timeOfDay([hours = 0, minutes = 0, seconds = "0", half, sign, ...zone]) {
  const hour = half ? (hours % 12) + (half === "p" ? 12 : 0) : Number(hours);
  const offset = (sign === "-" ? -1 : 1) * (60 * (zone[0] ?? 0) + Number(zone[1] ?? 0));
  return (60 * (60 * hour + Number(minutes) - offset) + Number(seconds.replace(",", "."))) / 86400;
}

// [year, month, day] under each order.
function calendarDates({ vocabulary }, text) {
  const [, first, separator, second, third] = THREE_NUMBERS.exec(text) ?? [];
  if (first?.length === 4) return { any: [first, second, third] };
  if (first) {
    const isVersion = separator === "." && (first + second + third).length < 6; // as 1.2.10 is
    if (isVersion || ![2, 4].includes(third.length)) return {};
    return {
      dmy: [fullYear(third), second, first],
      mdy: [fullYear(third), first, second],
      ymd: [fullYear(first), second, third],
    };
  }
  const yearFirst = YEAR_FIRST.exec(text) ?? COMPACT_DATE.exec(text);
  if (yearFirst) return { any: [yearFirst[1], yearFirst[2], yearFirst[3] ?? 1] };
  const monthFirst = MONTH_FIRST.exec(text);
  if (monthFirst) return { any: [monthFirst[2], monthFirst[1], 1] };
  const quarter = QUARTER.exec(text);
  if (quarter) return { any: [quarter[1] ?? quarter[4], 3 * (quarter[2] ?? quarter[3]) - 2, 1] };
  const week = ISO_WEEK.exec(text);
  if (week) return dateInWeek(Number(week[1]), Number(week[2]), Number(week[3] ?? 1));

  const unaccented = text.normalize("NFD").replace(/[\u0300-\u036f]/g, "");
  const [, name = "", shortYear] = MONTH_AND_SHORT_YEAR.exec(unaccented) ?? [];
  const month = entryOf(vocabulary.months, name);
  if (month) return { any: [fullYear(shortYear), month, 1] };
  const tokens = unaccented.replace(FILLER_WORDS, " ").match(/\d+|[\p{L}_]+/gu) ?? [];
  const months = tokens.map((token) => entryOf(vocabulary.months, token)).filter(Boolean);
  const digits = tokens.filter((token) => /^(\d\d?|\d{4})$/.test(token));
  if (months.length !== 1 || digits.length !== tokens.length - 1) return {};
  if (digits.length === 1 && digits[0].length === 4) return { any: [digits[0], months[0], 1] };
  if (digits.length !== 2) return {};
  const [day, year] = digits[0].length === 4 ? digits.reverse() : digits;
  return { any: [fullYear(year), months[0], day] };
}

// ISO weeks start on Monday. The first has 4 January, and each belongs to its Thursday's year.
function dateInWeek(year, week, weekday) {
  const fourth = dayOf([year, 1, 4]);
  const monday = fourth - ((((fourth + 3) % 7) + 7) % 7) + 7 * (week - 1);
  const [thursday, date] = [3, weekday - 1].map((n) => new Date((monday + n) * MILLISECONDS_A_DAY));
  if (thursday.getUTCFullYear() !== year) return {};
  return { any: [date.getUTCFullYear(), date.getUTCMonth() + 1, date.getUTCDate()] };
}

// Two digits run from 1969 to 2068, as in POSIX.
function fullYear(digits) {
  return digits.length > 2 ? digits : 1969 + ((Number(digits) + 31) % 100);
}

// The orders that all these dates allow. The year comes first only where nothing else is possible.
function possibleOrders(dates) {
  const unsettled = dates.filter((readings) => Object.keys(readings).some((key) => key !== "any"));
  const isPossible = (order) => unsettled.every((readings) => order in readings);
  const usual = ["dmy", "mdy"].filter(isPossible);
  return usual.length ? usual : ["ymd"].filter(isPossible);
}

// From the date itself, the rest of the row, or the training file.
function chooseOrder(task, column, cell, readings) {
  if (column.order === "ymd" && "ymd" in readings) return "ymd";
  const orders = possibleOrders([readings]);
  if (orders.length === 1) return orders[0];
  // No country writes the month first with points.
  if (readings.dmy === readings.mdy || /^\d+\./.test(cell.word)) return "dmy";
  const elsewhere = possibleOrders(cell.rowWords.map((word) => parseDate(task, word)));
  if (elsewhere.length === 1 && orders.includes(elsewhere[0])) return elsewhere[0];
  const remedy = "write it like 2024-12-31.";
  if (!orders.includes(column.order)) {
    throw new Error(`${cell.quoted} could have the day or the month first. To tell, ${remedy}`);
  }
  const first = column.order === "dmy" ? "day" : "month";
  cell.note(
    `Read ${cell.quoted} with the ${first} first, as in the training file. If it is not, ${remedy}`,
  );
  return column.order;
}
