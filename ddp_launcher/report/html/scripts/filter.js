// The filter box. KEY=VALUE means what it means to `status --where`, and test_table.py holds the two equal.

const QUOTED = String.raw`"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'`;
const SCALAR = new RegExp(String.raw`\s*(?:${QUOTED}|(?:\$\{[^}]*\}|\\.|[^\]},])*)`, "y");
const TERM = new RegExp(String.raw`(?:'[^']*'|${QUOTED}|\[[^\]]*\]|\{[^}]*\}|\\.|\S)+`, "g");

// Equal values get equal keys, however they are spelt: 1e-3 and 0.001, or adam and "adam".
function keyOfScalar(text) {
  if (/^["']/.test(text)) {
    const quote = text[0]; // in Hydra's quotes, a backslash escapes only before a quote
    const unescape = (_, slashes, next) => slashes.slice(0, slashes.length / 2) + next;
    return JSON.stringify(text.slice(1, -1).replace(new RegExp(String.raw`(\\+)(${quote}|$)`, "g"), unescape));
  }
  const word = text
    .toLowerCase()
    .replace(/(\d)_(?=\d)/g, "$1")
    .replace(/^\+/, "");
  if (/^-?(0|[1-9]\d*)$/.test(word)) return String(BigInt(word));
  if (/^-?((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[-+]?\d+)?$/.test(word)) return keyOfCell(Number(word));
  if (/^(true|false|null|nan|-?inf)$/.test(word)) return word;
  if (/^-?Infinity$/.test(text)) return word.slice(0, -5); // as JSON spells it inside a list
  return JSON.stringify(text.replace(/\\([^\w])/g, "$1"));
}

// The key of each value in `a,[1,2],{b:3}`, in Hydra's grammar or in JSON.
function keysOfValues(text) {
  let at = 0;
  const take = (pattern) => {
    pattern.lastIndex = at;
    const found = pattern.exec(text)?.[0] ?? "";
    at += found.length;
    return found.trim();
  };
  const listOf = (item) => {
    const keys = [item()];
    while (take(/\s*,/y)) keys.push(item());
    take(/\s*[\]}]/y);
    return keys;
  };
  const entry = () => take(/[^:}]*:?/y).replace(/[\s"]/g, "") + value();
  const value = () => {
    if (take(/\s*\[/y)) return `[${listOf(value)}]`;
    return take(/\s*\{/y) ? `{${listOf(entry).sort()}}` : keyOfScalar(take(SCALAR));
  };
  return listOf(value);
}

function keyOfCell(cell) {
  if (cell?.spelling) return keysOfValues(cell.spelling)[0];
  return Number.isInteger(cell) ? String(BigInt(cell)) : JSON.stringify(cell);
}

// Overrides are pasted as a shell takes them: 'note='"'"'c, d'"'"'' or "note='c, d'" is note='c, d'.
function withoutShellQuotes(term) {
  if (!/^["']/.test(term)) return term;
  return term.replace(/'([^']*)'|"([^"]*)"/g, (_, single, double) => single ?? double);
}

function testOfCondition(column, written) {
  // a,b finds a, b, and the text "a,b".
  const keys = column.isText ? written.split(",").map(keyOfCell) : keysOfValues(written);
  const wanted = new Set(keys.length > 1 ? [...keys, keyOfCell(written)] : keys);
  column.keys ??= column.cells.map(keyOfCell);
  return (row) => wanted.has(column.keys[row]);
}

// A word alone finds the rows that have it as a whole cell. Only if there are none, it finds a part of a text.
function testOfWord(table, word) {
  const columns = [...table.columns.values()];
  const textsOf = (column) => (column.lowered ??= column.cells.map((cell) => exactText(cell).toLowerCase()));
  const whole = (row) => table.shown.some((name) => textsOf(table.columns.get(name))[row] === word);
  const part = (row) => columns.some((each) => !isNumber(each.cells[row]) && textsOf(each)[row].includes(word));
  return table.order.some(whole) ? whole : part;
}

// A config value that all jobs share has no column, but a filter may name it.
function sharedColumn(table, key) {
  const [, cell] = data.sharedConfig.find(([name]) => name === key) ?? [];
  return cell !== undefined && { cells: table.rows.map((row) => (row.hasConfig ? cell : null)) };
}

// `matches` tests a row, and `unknown` has the keys that are no column.
function parseFilter(table, text) {
  const unknown = [];
  const tests = (text.match(TERM) ?? []).map(withoutShellQuotes).map((term) => {
    // The override ~key, which deletes a key, has a column of that name.
    const [, key, written = "true"] = term.match(/^\+*([^=]+)=(.*)$/s) ?? term.match(/^(~.+)$/) ?? [];
    if (key === undefined) return testOfWord(table, term.toLowerCase());
    const column = table.columns.get(key) ?? sharedColumn(table, key);
    if (column) return testOfCondition(column, written);
    unknown.push(key);
    return () => false;
  });
  return { matches: (row) => tests.every((test) => test(row)), unknown };
}
