// What the reader has set: the table (of jobs or of configs), its filter and order, and the rows to compare.
// A row is an index into its table's `rows`. The other scripts change the state here, and listen for changes.

const PALETTE = [
  "#1d4ed8",
  "#e8590c",
  "#0b8f6a",
  "#c2258f",
  "#7b3fe4",
  "#8a5a2b",
  "#0c9fc4",
  "#8f9a00",
  "#d92626",
  "#374151",
];
const DASHES = ["solid", "dash", "dot", "dashdot"]; // for more rows than there are colours

function openTable(stored) {
  const columns = new Map(stored.columns.map((column) => [column.name, column]));
  return {
    ...stored,
    columns,
    spreads: new Map(stored.spreads),
    cell: (row, name) => columns.get(name).cells[row],
    sort: null,
    filter: "",
    hint: "",
    matching: stored.order,
    chosen: new Map(), // each chosen row's place in the palette, which it keeps while other rows come and go
  };
}

const jobs = openTable(data.jobs);
const configs = data.configs && openTable(data.configs);
// After a final round, the configs are only the finalists, and the search itself is seen in the jobs.
const state = { table: configs?.noun === "config" ? configs : jobs };

// `table` is announced when another table is shown, `rows` after a sort or filter, `choice` for the chosen rows, and
// `goal` for the result that verdicts are about.
const changes = new EventTarget();
const announce = (kind) => changes.dispatchEvent(new Event(kind));
const onChange = (kinds, listener) => kinds.forEach((kind) => changes.addEventListener(kind, listener));

function showTable(table) {
  state.table = table;
  announce("table");
}

function arrange(settings) {
  const table = Object.assign(state.table, settings);
  const { matches, hint } = parseFilter(table, table.filter);
  const order = table.sort ? table.columns.get(table.sort.name)[table.sort.direction] : table.order;
  Object.assign(table, { matching: order.filter(matches), hint });
  announce("rows");
}

// A filter on a key that only the other table has, such as the seed among means, moves to that table.
function filterBy(text) {
  const other = state.table === jobs ? configs : jobs;
  const hasKeys = (table) => parseFilter(table, text).hasKeys;
  if (other && !hasKeys(state.table) && hasKeys(other)) {
    arrange({ filter: "" });
    showTable(Object.assign(other, { filter: text }));
  }
  arrange({ filter: text });
}

function toggleChosen(row) {
  const { chosen } = state.table;
  const taken = new Set(chosen.values());
  let place = 0;
  while (taken.has(place)) place++;
  if (!chosen.delete(row)) chosen.set(row, place);
  announce("choice");
}

function clearChosen() {
  state.table.chosen.clear();
  announce("choice");
}

// The rows that have a colour and a label of their own: the chosen rows, or else all, if only a few match the filter.
function labelledRows() {
  const { chosen, matching } = state.table;
  const few = matching.length <= PALETTE.length ? [...matching].sort((a, b) => a - b) : [];
  return new Map(
    (chosen.size ? [...chosen] : few.map((row, place) => [row, place])).map(([row, place]) => [
      row,
      { color: PALETTE[place % PALETTE.length], dash: DASHES[Math.floor(place / PALETTE.length) % DASHES.length] },
    ]),
  );
}

// The settings, also those of config files, in which these rows are not all equal.
function differingSettings(rows) {
  const { settings, cell } = state.table;
  return settings.filter((name) => new Set(rows.map((row) => keyOfCell(cell(row, name)))).size > 1);
}

// A row's result, with its standard deviation if it is a mean.
function resultText(table, row, name) {
  const spread = table.spreads.has(name) ? table.cell(row, table.spreads.get(name)) : null;
  return (
    roundedText(table.cell(row, name)) + (isNumber(spread) ? ` ± ${roundedText(Number(spread.toPrecision(2)))}` : "")
  );
}
