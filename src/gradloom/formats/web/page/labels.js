// Labels that share a long start or end look alike in a narrow place, so that part is left out.

const SHORTEST_WORTH_LEAVING_OUT = 10; // characters
const LONGEST_LEFT_WHOLE = 16;
const WORD_AT_THE_END = /[\p{L}\p{M}\p{N}]+$/u;

// `shorten` takes one of `labels`, and `explanation` is a sentence on what it leaves out, or "".
export function sharedEndsOf(labels) {
  const distinct = [...new Set(labels.map(String))];
  const isLong = distinct.length > 1 && distinct.some((text) => text.length > LONGEST_LEFT_WHOLE);
  const reversed = (text) => [...text].reverse().join("");
  const start = isLong ? sharedStart(distinct) : "";
  const rests = distinct.map((text) => reversed(text.slice(start.length)));
  const end = isLong ? reversed(sharedStart(rests)) : "";
  const shorten = (label) => {
    const middle = String(label).slice(start.length, end ? -end.length : undefined);
    return `${start && "…"}${middle}${end && "…"}`;
  };
  const parts = [start && `start with “${start}”`, end && `end with “${end}”`].filter(Boolean);
  return { shorten, explanation: parts.length ? `These labels ${parts.join(" and ")}.` : "" };
}

// It leaves something of every text, and ends between words unless there is only one long word.
function sharedStart(texts) {
  const [first, ...others] = texts.map((text) => [...text]);
  const differsAt = (at) => [first, ...others].some((x) => x[at] !== first[at] || !x[at + 1]);
  const shared = first.slice(0, first.findIndex((_, at) => differsAt(at))).join("");
  const choices = [shared.replace(WORD_AT_THE_END, ""), shared];
  return choices.find((text) => text.length >= SHORTEST_WORTH_LEAVING_OUT) ?? "";
}
