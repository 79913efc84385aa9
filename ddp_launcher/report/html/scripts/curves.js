// The learning curves: a chart for each metric. A config's curve is its mean, in a band of one standard deviation.

const MOST_CURVES = 200;
const MOST_LEGEND_LINES = 4; // of one name
const PIXELS_PER_LETTER = 7.5; // of the legend, with room for its lines

// The lines of each row's name, with the swept values that tell the rows apart if those take few enough.
function legendLines(rows, width) {
  const { table } = state;
  const keys = differingSettings(rows).filter((name) => table.swept.includes(name));
  const pairs = keys.map((name) => {
    const texts = rows.map((row) => roundedText(table.cell(row, name)));
    const labels = shortLabels(texts, 20);
    return texts.map((text) => `${name}=${labels.get(text)}`);
  });
  const longest = width / PIXELS_PER_LETTER;
  const addWord = (lines, word) =>
    `${lines.at(-1)} ${word}`.length <= longest ? [...lines.slice(0, -1), `${lines.at(-1)} ${word}`] : [...lines, word];
  const long = rows.map((row, at) => pairs.map((each) => each[at]).reduce(addWord, [`${table.rows[row].name}:`]));
  const fit = (lines) => lines.length <= MOST_LEGEND_LINES && lines.every((line) => line.length <= longest);
  const fits = keys.length && long.every(fit);
  return new Map(
    rows.map((row, at) => {
      const lines = fits ? long[at] : [table.rows[row].name];
      return [row, table.rows[row].isBest ? [...lines.slice(0, -1), `${lines.at(-1)} ★`] : lines];
    }),
  );
}

// The step and value at which a curve is last seen, which is early if it went NaN.
function endOf([steps, values] = [[], []]) {
  const at = values.map(isNumber).lastIndexOf(true);
  return at < 0 ? [null, null] : [steps[at], values[at]];
}

// One line with gaps between the curves, since plotly is slow with many traces, and a dot at each curve's end.
function curveTraces(curves, line, legend) {
  const lines = { x: [], y: [], customdata: [] };
  const ends = { x: [], y: [], customdata: [] };
  const add = (trace, row, x, y) => {
    trace.x.push(x);
    trace.y.push(y);
    trace.customdata.push(row);
  };
  for (const [row, [steps, values]] of curves) {
    steps.forEach((step, at) => add(lines, row, step, values[at]));
    add(lines, row, null, null);
    add(ends, row, ...endOf([steps, values]));
  }
  return [
    { ...lines, mode: "lines", line, name: legend?.map(plain).join("<br>") ?? "", showlegend: Boolean(legend) },
    { ...ends, mode: "markers", marker: { color: line.color, size: 2 + 2 * line.width }, showlegend: false },
  ];
}

function bandTrace([steps, means, spreads], color) {
  const known = [...steps.keys()].filter((at) => means[at] !== null && spreads[at] !== null);
  const back = [...known].reverse();
  return {
    x: [...known, ...back].map((at) => steps[at]),
    y: [...known.map((at) => means[at] + spreads[at]), ...back.map((at) => means[at] - spreads[at])],
    mode: "none",
    fill: "toself",
    fillcolor: faint(color, 0.16),
    hoverinfo: "skip",
    showlegend: false,
  };
}

// A mean ends once a repeat stops early or goes NaN, so the repeats that go on are drawn too.
function longerRepeats(metric, row) {
  const ofJobs = jobs.curves.find(({ name }) => name === metric.name).rows;
  const lastStep = (curve) => endOf(curve)[0] ?? -Infinity;
  const repeats = configs.rows[row].jobs.map((job) => ofJobs[job]);
  return repeats.filter((curve) => lastStep(curve) > lastStep(metric.rows[row])).map((curve) => [row, curve]);
}

// The vertical axis fits the compared curves, or a few poor jobs would press them together.
function rangeOf(traces, isLog) {
  const values = traces.flatMap(({ y }) => y.filter(isNumber)).map((value) => (isLog ? Math.log10(value) : value));
  const sorted = values.filter(Number.isFinite).sort((a, b) => a - b);
  const margin = (sorted.at(-1) - sorted[0]) / 15;
  return margin > 0 ? [sorted[0] - margin, sorted.at(-1) + margin] : undefined;
}

function curvesChart(metric) {
  const { table } = state;
  const labelled = labelledRows();
  const names = legendLines([...labelled.keys()], find("#curves .chart").clientWidth);
  const withCurves = (rows) => rows.filter((row) => row in metric.rows).map((row) => [row, metric.rows[row]]);
  const drawn = table.matching
    .filter((row) => row in metric.rows)
    .filter((row, at) => at < MOST_CURVES || table.rows[row].isBest);
  const background = backgroundGroups(drawn, labelled).flatMap(({ name, members, color, isBest }) => {
    const standsOut = isBest && !labelled.size;
    const line = { color: standsOut ? color : faint(color), width: standsOut ? 1.5 + 1 / members.length : 1 };
    const bands = standsOut && table === configs ? members.map((row) => bandTrace(metric.rows[row], color)) : [];
    return [...bands, ...curveTraces(withCurves(members), line, labelled.size ? null : [name])];
  });
  const own = [];
  for (const [row, { color, dash }] of labelled) {
    const repeats = table === configs ? longerRepeats(metric, row) : [];
    const hasCurve = row in metric.rows; // a config has none if its repeats share no step
    const thin = { color: faint(color), width: 1 };
    if (repeats.length) own.push(...curveTraces(repeats, thin, hasCurve ? null : names.get(row)));
    if (!hasCurve) continue;
    if (table === configs) own.push(bandTrace(metric.rows[row], color));
    own.push(...curveTraces(withCurves([row]), { color, dash, width: 2 }, names.get(row)));
  }
  // The legend may need a line for each row, in a narrow window.
  const legend = {
    orientation: "h",
    yref: "container",
    y: 0,
    yanchor: "bottom",
    maxheight: 1000,
    itemclick: false,
    itemdoubleclick: false,
  };
  const traces = [...background, ...own];
  const isLog = find("#curves input").checked;
  const xaxis = { title: axisTitle("step"), dtick: wholeTick(traces.flatMap(({ x }) => x.filter(isNumber))) };
  const range = rangeOf(own, isLog);
  const yaxis = { type: isLog ? "log" : "linear", ...(range ? { range } : { autorange: true }) };
  const height = 280 + 16 * [...names.values()].flat().length;
  return [traces, layoutWith(xaxis, yaxis, { showlegend: true, legend, height, hovermode: false })];
}

function showCurves() {
  const { table } = state;
  removeCharts("#curves");
  find("#curves label").hidden = !table.curves.length;
  const about = joinSentences(
    table === configs && "Means, in a band of one standard deviation.",
    table.rows.length > MOST_CURVES && `Of the table's first ${MOST_CURVES} rows: sort or filter it to see others.`,
    table.curves.some((metric) => metric.isThinned) && "Long curves are thinned, and keep their highs and lows.",
  );
  find("#curves .note").textContent = table.curves.length ? about : "No job has logged a metric.";
  for (const metric of table.curves) {
    addChart("#curves", metric.name, {
      make: () => curvesChart(metric),
      listen: listenToLines,
      describe: ({ customdata: row, x, y }) => [
        rowTitle(row),
        `${metric.name} at step ${x}: ${roundedText(y)}`,
        ...describeRow(table, row),
      ],
    });
  }
}

function setUpCurves() {
  find("#curves input").onchange = () => redraw("#curves");
  addEventListener("resize", () => redraw("#curves")); // the legend's names depend on the width
  onChange(["table"], showCurves);
  onChange(["rows", "choice"], () => redraw("#curves"));
}
