// Cells as text. A cell is null, a number, a text, or the `spelling` of another value: see tables.py.

const LONGEST_CELL = 40;

const isNumber = (cell) => typeof cell === "number";
const percent = (share) => `${Math.round(100 * share)}%`;
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const joinSentences = (...sentences) => sentences.filter(Boolean).join(" ");
const listSome = (items, most = 12) =>
  items.slice(0, most).join(", ") + (items.length > most ? ` and ${items.length - most} more` : "");

const exactText = (cell) => cell?.spelling ?? String(cell ?? "");

function roundedText(cell) {
  if (!isNumber(cell) || Number.isSafeInteger(cell)) return exactText(cell);
  const rounded = Number(cell.toPrecision(6));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

// A function that splits a text into stretches, and says of each whether all of `texts` have its words.
function sharedStretches(texts) {
  const wordsOf = (text) => text.match(/[^/\s,]+[/\s,]*|[/\s,]+/g) ?? [];
  const counts = new Map();
  for (const text of texts) for (const word of new Set(wordsOf(text))) counts.set(word, (counts.get(word) ?? 0) + 1);
  return (text) =>
    wordsOf(text).reduce((stretches, word) => {
      const isShared = counts.get(word) === texts.length;
      const last = stretches.at(-1);
      if (last?.isShared === isShared) last.text += word;
      else stretches.push({ text: word, isShared });
      return stretches;
    }, []);
}

// A label for each text. A long text loses the words that all have, and then its middle, but no two labels are equal.
function shortLabels(allTexts, longest) {
  const texts = [...new Set(allTexts)];
  const stretchesOf = sharedStretches(texts.filter((text) => text.length > longest));
  const withoutShared = (text) =>
    stretchesOf(text)
      .map((each) => (each.isShared ? "…" : each.text))
      .join("");
  const withoutMiddle = (text) => `${text.slice(0, longest / 2)}…${text.slice(1 - longest / 2)}`;
  let labels = texts;
  for (const shorten of [withoutShared, withoutMiddle]) {
    const shorter = labels.map((label) => (label.length > longest ? shorten(label) : label));
    if (new Set(shorter).size === texts.length && !shorter.includes("…")) labels = shorter;
  }
  return new Map(texts.map((text, at) => [text, labels[at]]));
}

// A cell as the table prints it.
function printedText(column, row) {
  const cell = column.cells[row];
  if (isNumber(cell)) return roundedText(cell);
  column.labels ??= shortLabels(column.cells.filter((each) => !isNumber(each)).map(exactText), LONGEST_CELL);
  return column.labels.get(exactText(cell));
}
