// A result against each swept key, and with several objectives each against the others.

const MOST_TICKS = 12;
const MOST_CHOICES = 30;
const LONGEST_TICK = 18;
const declaredScales = new Map(data.scales);

// An axis has plotly's settings, and `place`, which gives a row's position on it or null.
function numberAxis(name, scale = "linear") {
  const { cells } = state.table.columns.get(name);
  const numbers = cells.filter(isNumber).sort((a, b) => a - b);
  const type = numbers[0] > 0 ? scale : "linear";
  const decades = Math.log10(numbers.at(-1) / numbers[0]);
  const logTick = decades > 1.5 ? Math.ceil(decades / 5) : undefined; // plotly would also label 2 and 5 in each decade
  const dtick = type === "log" ? logTick : wholeTick(numbers);
  return { place: (row) => (isNumber(cells[row]) ? cells[row] : null), axis: { type, dtick } };
}

// One place for each value, in the order in which the table sorts them.
function choiceAxis(name) {
  const { cells, ascending } = state.table.columns.get(name);
  const values = ascending.map((row) => cells[row]).filter((cell) => cell !== null);
  const choices = new Map(values.map((cell) => [keyOfCell(cell), roundedText(cell)]));
  const places = new Map([...choices.keys()].map((key, at) => [key, at]));
  const texts = [...choices.values()];
  const labels = shortLabels(texts, LONGEST_TICK);
  const tickvals = [...texts.keys()].filter((at) => at % Math.ceil(texts.length / MOST_TICKS) === 0);
  const ticktext = tickvals.map((at) => wrapped(labels.get(texts[at]), LONGEST_TICK));
  // Rows are spread a little, so that those with equal values do not hide each other.
  const spread = (row) => (((row * 0.618) % 1) - 0.5) * 0.3;
  return {
    place: (row) => (cells[row] === null ? null : places.get(keyOfCell(cells[row])) + spread(row)),
    axis: { type: "linear", range: [-0.6, texts.length - 0.4], tickvals, ticktext },
  };
}

// A search's range has the scale that it was declared with. No scale is guessed from the values.
function axisOfKey(name) {
  const values = state.table.columns.get(name).cells.filter((cell) => cell !== null);
  const isRange = name === "job" || declaredScales.has(name) || new Set(values).size > MOST_CHOICES;
  return isRange && values.every(isNumber) ? numberAxis(name, declaredScales.get(name)) : choiceAxis(name);
}

const isLogResult = () => find("#parameters input").checked;
const canBeDrawn = (cell) => isNumber(cell) && (cell > 0 || !isLogResult());

function scatterChart(xName, { place, axis }, yName) {
  const { table } = state;
  const labelled = labelledRows();
  const resultOf = (row) => table.cell(row, yName);
  const hasPoint = (row) => canBeDrawn(resultOf(row)) && place(row) !== null;
  const drawn = table.matching.filter(hasPoint);
  const trace = (rows, color, size, isBest, symbol = "circle") => ({
    mode: "markers",
    x: rows.map(place),
    y: rows.map(resultOf),
    customdata: rows,
    marker: { color, size: isBest ? 13 : size, symbol: isBest ? "star" : symbol },
    error_y: table.spreads.has(yName)
      ? { array: rows.map((row) => table.cell(row, table.spreads.get(yName))), color, thickness: 1, width: 0 }
      : undefined,
  });
  // A colour of its own no longer tells a row's status, so the symbol does.
  const symbolOf = (row) => (table.rows[row].status === "done" ? "circle" : "x-thin-open");
  const traces = [
    ...backgroundGroups(drawn, labelled).map(({ members, color, isBest }) =>
      trace(members, isBest ? color : faint(color), drawn.length > 500 ? 4 : 7, isBest),
    ),
    ...[...labelled]
      .filter(([row]) => hasPoint(row))
      .map(([row, { color }]) => trace([row], color, 9, table.rows[row].isBest, symbolOf(row))),
  ];
  const yaxis = { type: isLogResult() ? "log" : "linear", title: axisTitle(yName) };
  return [traces, layoutWith({ ...axis, title: axisTitle(xName) }, yaxis, { height: 240 })];
}

function whyLeftOut(cell) {
  if (cell === null) return "missing";
  if (isNumber(cell)) return "not above 0";
  return { nan: "NaN", inf: "infinite", "-inf": "infinite" }[cell.spelling] ?? "no number";
}

function noteRowsLeftOut() {
  const { table } = state;
  const menu = find("#parameters select");
  const names = table.objectives.length > 1 ? [menu.value, ...table.objectives] : [menu.value];
  const sentences = [];
  for (const name of menu.length ? new Set(names) : []) {
    const leftOut = table.matching.filter((row) => !canBeDrawn(table.cell(row, name)));
    for (const [reason, rows] of groupBy(leftOut, (row) => whyLeftOut(table.cell(row, name)))) {
      const labels = listSome(rows.map((row) => table.rows[row].label));
      sentences.push(`Not drawn: ${plural(rows.length, table.noun)} whose ${name} is ${reason} (${labels}).`);
    }
  }
  find("#left-out").textContent = sentences.join(" ");
}

function showParametersKey() {
  const { table } = state;
  const labelled = labelledRows();
  const result = find("#parameters select").value;
  const isDrawn = (row) => table.columns.has(result) && canBeDrawn(table.cell(row, result));
  const own = [...labelled.keys()].filter(isDrawn);
  const names = legendLines([...labelled.keys()], find("#parameters").clientWidth);
  const groups = backgroundGroups(table.matching.filter(isDrawn), labelled);
  const signOf = ({ isBest, status }) => (isBest ? "★" : status === "done" ? "●" : "✕");
  const textOf = (row) => names.get(row).join(" ").replace(/ ★$/, ", best");
  const entries = [
    ...own.map((row) => [signOf(table.rows[row]), labelled.get(row).color, textOf(row)]),
    ...groups.map(({ name, color, isBest }) => [isBest ? "★" : "●", color, labelled.size && !isBest ? "others" : name]),
    own.some((row) => table.rows[row].status !== "done") && ["✕", "inherit", "not done"],
    table.spreads.has(result) && ["│", "inherit", "± one standard deviation"],
  ];
  showKey("#parameters", entries.filter(Boolean));
}

function showParameters() {
  const { table } = state;
  const menu = find("#parameters select");
  const before = menu.value;
  const results = table.results.filter(
    (name) => table.objectives.includes(name) || table.columns.get(name).cells.some(isNumber),
  );
  removeCharts("#parameters");
  find("#parameters").hidden = !results.length;
  menu.replaceChildren(...results.map((name) => element("option", { value: name, selected: name === before }, name)));
  if (!results.length) return;
  const describe = ({ customdata: row }) => [rowTitle(row), ...describeRow(table, row)];
  const add = (caption, make) => addChart("#parameters", caption, { make, describe, listen: listenToPoints });
  table.objectives.forEach((x, at) => {
    for (const y of table.objectives.slice(at + 1)) {
      add("Pareto front ★", () => scatterChart(x, numberAxis(x), y));
    }
  });
  for (const key of table.swept.filter((name) => !configs?.over.includes(name))) {
    add("", () => scatterChart(key, axisOfKey(key), menu.value));
  }
}

function setUpParameters() {
  const update = () => {
    noteRowsLeftOut();
    showParametersKey();
    redraw("#parameters");
  };
  find("#parameters select").onchange = find("#parameters input").onchange = update;
  onChange(["table"], showParameters);
  onChange(["goal"], () => {
    const menu = find("#parameters select");
    if ([...menu.options].some(({ value }) => value === goalColumn())) menu.value = goalColumn();
    update();
  });
  onChange(["table", "rows", "choice"], update);
}
