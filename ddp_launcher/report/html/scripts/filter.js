// The filter box. KEY=VALUE means what it means to `status --where`, and test_table.py holds the two equal.
// Only where that finds no row does a value count as the page prints it: rounded, shortened, or as a range of jobs.

const QUOTED = String.raw`"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'`;
const SCALAR = new RegExp(String.raw`\s*(?:${QUOTED}|(?:\$\{[^}]*\}|\\.|[^\]},])*)`, "y");
const TERM = new RegExp(String.raw`(?:'[^']*'|${QUOTED}|\[[^\]]*\]|\{[^}]*\}|\\.|\S)+`, "g");

const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const JOB_RANGES = /^\d+(-\d+)?(,\s*\d+(-\d+)?)*$/;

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

// The first of these tests that finds a row.
const firstThatFinds = (table, ...tests) => tests.find((test) => table.order.some(test)) ?? (() => false);

function testOfPrinted(table, column, written) {
  const pieces = [written, ...written.split(",")].map((each) => each.trim());
  const wanted = new Set(pieces.filter((each) => each && !table.order.some(testOfCondition(column, each))));
  const numbers = new Set([...wanted].map(Number));
  return (row) => {
    const text = printedText(column, row);
    return isNumber(column.cells[row]) ? numbers.has(Number(text)) : wanted.has(text);
  };
}

// 50-54, or 0-2,7. A config is found by any of its jobs.
function testOfJobs(table, written) {
  const ranges = JOB_RANGES.test(written) ? written.split(",").map((each) => each.split("-").map(Number)) : [];
  const isWanted = (job) => ranges.some(([first, last = first]) => first <= job && job <= last);
  const numbers = jobs.columns.get("job").cells;
  return (row) => table.rows[row].label === written || table.rows[row].jobs.some((job) => isWanted(numbers[job]));
}

function testOfEquality(table, column, written) {
  const printed = column.name === table.shown[0] ? testOfJobs(table, written) : testOfPrinted(table, column, written);
  const exact = testOfCondition(column, written);
  return (row) => exact(row) || printed(row);
}

function testOfOrder(column, operator, written) {
  const numberOf = (cell) => (isNumber(cell) ? cell : Number(cell?.spelling?.replace("inf", "Infinity") ?? NaN));
  const limit = written ? numberOf({ spelling: written.replaceAll("_", "") }) : NaN;
  return (row) => ORDERS[operator](numberOf(column.cells[row]), limit);
}

// A word alone finds the rows that have it as a whole cell. Only if there are none, it finds a part of a text.
function testOfWord(table, word) {
  const columns = [...table.columns.values()];
  const shown = table.shown.map((name) => table.columns.get(name));
  const textsOf = (column) => (column.lowered ??= column.cells.map((cell) => exactText(cell).toLowerCase()));
  return firstThatFinds(
    table,
    (row) => shown.some((each) => textsOf(each)[row] === word),
    (row) => shown.some((each) => printedText(each, row).toLowerCase() === word),
    /[-,]/.test(word) ? testOfJobs(table, word) : () => false,
    (row) => columns.some((each) => !isNumber(each.cells[row]) && textsOf(each)[row].includes(word)),
  );
}

// A config value that all jobs share has no column, but a filter may name it.
function sharedColumn(table, key) {
  const [, cell] = data.sharedConfig.find(([name]) => name === key) ?? [];
  return cell !== undefined && { cells: table.rows.map((row) => (row.hasConfig ? cell : null)) };
}

function describeValues(table, key, column) {
  const rows = (column.ascending ?? table.order).filter((row) => column.cells[row] !== null);
  const texts = [...new Set(rows.map((row) => printedText(column, row)))];
  const numbers = rows.map((row) => column.cells[row]).filter(isNumber);
  if (texts.length <= 6 || !numbers.length) return `${key} has ${listSome(texts, 6) || "no values"}`;
  return `${key} goes from ${roundedText(numbers[0])} to ${roundedText(numbers.at(-1))}`;
}

// A term's `test` of a row, and the `hint` for when it finds none.
function parseTerm(table, term) {
  const columnOf = (key) =>
    table.columns.get(key === "jobs" && !table.columns.has(key) ? "job" : key) ?? sharedColumn(table, key);
  // The override ~key, which deletes a key, has a column of that name. A key itself may have a < in it.
  const patterns = [/^\+*([^=]+)(=)(.*)$/s, /^\+*([^=<>!]+?)\s*([<>]=?|!=|==?)\s*(.*)$/s, /^(~.+)$/];
  const readings = patterns.map((pattern) => term.match(pattern)).filter(Boolean);
  const known = readings.find(([, key, , written]) => columnOf(key) && !written?.startsWith("="));
  const [, key, operator = "=", written = "true"] = known ?? readings.at(-1) ?? [];
  const asWord = () => testOfWord(table, term.toLowerCase());
  if (key === undefined)
    return { test: asWord(), hint: () => `no cell has ${term}. Try KEY=VALUE, KEY>NUMBER or a word` };
  if (!known) return { test: term.includes("=") ? () => false : asWord(), unknown: key };
  const column = columnOf(key);
  const hint = () => describeValues(table, key, column);
  if (operator in ORDERS) return { test: testOfOrder(column, operator, written), hint };
  const isEqual = testOfEquality(table, column, written);
  return { test: operator === "!=" ? (row) => !isEqual(row) : isEqual, hint };
}

// The page itself prints `lr = 0.1`, `jobs 0-2` and `0, 3`.
function termsOf(text) {
  const terms = [];
  for (const word of (text.match(TERM) ?? []).map(withoutShellQuotes)) {
    const last = terms.at(-1);
    if (/^jobs?$/.test(last) && /^\d/.test(word)) terms.push(`${terms.pop()}=${word}`);
    else if (last && /^([<>]=?|!=|==?)$/.test(word)) terms.push(`${terms.pop()} ${word}`);
    else if (/( [<>!=]=?|[<>]=?|\d,)$/.test(last ?? "")) terms.push(terms.pop() + word);
    else terms.push(word);
  }
  return terms;
}

// `matches` tests a row, and `hint` says why none matches.
function parseFilter(table, text) {
  let terms = termsOf(text).map((term) => parseTerm(table, term));
  const matches = (row) => terms.every(({ test }) => test(row));
  if (!table.order.some(matches)) {
    const whole = parseTerm(table, text.trim()); // a printed cell may have spaces in it
    if (table.order.some(whole.test)) terms = [whole];
  }
  const fruitless = terms.filter(({ test }) => !table.order.some(test));
  const unknown = fruitless.find((term) => term.unknown)?.unknown;
  if (unknown) return { matches, hasKeys: false, hint: `${unknown} is no column of the ${table.noun}s` };
  const why = fruitless[0]?.hint() ?? "none meets all these conditions";
  return { matches, hasKeys: true, hint: !terms.length || table.order.some(matches) ? "" : `0 ${table.noun}s: ${why}` };
}
