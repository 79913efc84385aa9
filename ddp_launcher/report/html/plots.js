// The plots. Each function gives plotly's traces and layout, and page.js puts them on the page.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const COLORS = {
  done: "#2a9d6f", pruned: "#a78bda", failed: "#dc4545", running: "#2b9fd8", interrupted: "#b59a3c",
  killed: "#b59a3c", cancelled: "#8a8f99", waiting: "#c3c8d0", "not run": "#c3c8d0",
};
const BEST = "#f59300", SELECTED = "#1d4ed8";
const MOST_CURVES = 200, MOST_TICKS = 12;

// A job is its index in data.rows.
const allJobs = data.rows.map((_, job) => job);
const columnIndex = new Map(data.columns.map((name, index) => [name, index]));
const cellOf = (job, name) => data.rows[job].cells[columnIndex.get(name)] ?? null;
const statusOf = (job) => cellOf(job, "status");
const isNumber = (value) => typeof value === "number";
const shorten = (text, most) => text.length > most ? `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}` : text;
const percent = (share) => `${Math.round(100 * share)}%`;
// Plotly's `opacity` would have each point blended on its own, which is slower to paint.
const faint = (color) => `rgba(${color.match(/\w\w/g).map((hex) => parseInt(hex, 16))},0.6)`;
// Plotly reads some HTML in its labels, so users' text must pass through here.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function format(value) {
  if (!isNumber(value) || Number.isInteger(value)) return String(value ?? "");
  const rounded = Number(value.toPrecision(5));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

const descriptions = [];
function describe(job) {
  const names = [...data.swept.slice(0, 10), ...data.outputs.slice(0, 4)].filter((name) => cellOf(job, name) !== null);
  return descriptions[job] ??= [
    `<b>job ${cellOf(job, "job")}</b>, ${statusOf(job)}`,
    ...names.map((name) => plain(`${shorten(name, 40)} = ${shorten(format(cellOf(job, name)), 60)}`)),
  ].join("<br>");
}

// The jobs of each colour, in the order of drawing: the best and the selected one lie on top.
function byColor(jobs, selected) {
  const groups = new Map([...Object.values(COLORS).reverse(), BEST, SELECTED].map((color) => [color, []]));
  for (const job of jobs) {
    groups.get(job === selected ? SELECTED : data.rows[job].isBest ? BEST : COLORS[statusOf(job)]).push(job);
  }
  return [...groups].filter(([, members]) => members.length)
    .map(([color, members]) => ({ color, members, standsOut: color === BEST || color === SELECTED }));
}

function layoutWith(xaxis, yaxis, more = {}) {
  const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, exponentformat: "e" };
  return {
    xaxis: { ...axis, ...xaxis }, yaxis: { ...axis, ...yaxis },
    margin: { l: 40, r: 8, t: 6, b: xaxis.title ? 40 : 24 }, font: { family: "system-ui, sans-serif", size: 11, color: "#4b5563" },
    showlegend: false, hovermode: "closest", hoverlabel: { bgcolor: "white", align: "left", font: { color: "#1f2937" } },
    ...more,
  };
}

function curvesPlot(metric, jobs, selected, isLog) {
  const drawn = jobs.filter((job) => job in metric.jobs).slice(0, MOST_CURVES);
  if (selected in metric.jobs && !drawn.includes(selected)) drawn.push(selected);
  // One trace for each colour, with gaps between the jobs: plotly is slow with many traces.
  const traces = byColor(drawn, selected).flatMap(({ color, members, standsOut }) => {
    const common = { type: "scatter", hovertemplate: "%{text}<br>step %{x}: %{y}<extra></extra>" };
    if (!standsOut) color = faint(color);
    const lines = { ...common, mode: "lines", line: { color, width: standsOut ? 2.5 : 1 } };
    const ends = { ...common, mode: "markers", marker: { color, size: standsOut ? 7 : 4 } };
    for (const trace of [lines, ends]) Object.assign(trace, { x: [], y: [], text: [], customdata: [] });
    const add = (trace, job, x, y) => {
      trace.x.push(x); trace.y.push(y); trace.text.push(describe(job)); trace.customdata.push(job);
    };
    for (const job of members) {
      const [steps, values] = metric.jobs[job];
      steps.forEach((step, at) => add(lines, job, step, values[at]));
      add(lines, job, null, null);
      add(ends, job, steps.at(-1), values.at(-1));
    }
    return [lines, ends];
  });
  return [traces, layoutWith({ title: { text: "step", standoff: 8 } }, { type: isLog ? "log" : "linear" })];
}

// Numbers get a scale, which is logarithmic if that spreads them better. Anything else gets one place for each value.
function axisFor(values) {
  const distinct = [...new Set(values)];
  if (distinct.every(isNumber)) {
    distinct.sort((a, b) => a - b);
    const low = distinct[0], high = distinct.at(-1), middle = distinct[(distinct.length - 1) >> 1];
    const isLog = low > 0 && high / low >= 20 && middle < low + (high - low) / 4;
    const ticks = distinct.length <= 5 ? { tickvals: distinct, ticktext: distinct.map(format) }
      : isLog && high / low >= 100 ? { dtick: Math.ceil(Math.log10(high / low) / 5) } : {};
    return { place: (value) => value, axis: { type: isLog ? "log" : "linear", ...ticks } };
  }
  distinct.sort((a, b) => String(a).localeCompare(String(b), "en", { numeric: true }));
  const places = new Map(distinct.map((value, index) => [value, index]));
  const ticked = distinct.filter((_, index) => index % Math.ceil(distinct.length / MOST_TICKS) === 0);
  return {
    // Spread a little, so that equal jobs do not hide each other.
    place: (value, job) => places.get(value) + ((job * 0.618) % 1 - 0.5) * 0.4,
    axis: {
      type: "linear", range: [-0.6, distinct.length - 0.4], tickvals: ticked.map((value) => places.get(value)),
      ticktext: ticked.map((value) => plain(shorten(format(value), 20))),
    },
  };
}

function scatterPlot(xOf, yOf, jobs, selected, isLog) {
  const drawn = jobs.filter((job) => xOf(job) !== null && isNumber(yOf(job)));
  const { place, axis } = axisFor(drawn.map(xOf));
  const traces = byColor(drawn, selected).map(({ color, members, standsOut }) => ({
    type: "scatter", mode: "markers", x: members.map((job) => place(xOf(job), job)), y: members.map(yOf),
    customdata: members, text: members.map(describe), hovertemplate: "%{text}<extra></extra>",
    marker: {
      color: standsOut ? color : faint(color), size: standsOut ? 13 : drawn.length > 500 ? 4 : 7,
      symbol: color === BEST ? "star" : "circle",
    },
  }));
  return [traces, layoutWith(axis, { type: isLog ? "log" : "linear" })];
}

function timelinePlot(selected) {
  const { lanes, seconds } = data.timeline;
  const [unit, unitSeconds] = seconds > 7200 ? ["hours", 3600] : seconds > 300 ? ["minutes", 60] : ["seconds", 1];
  const barsOf = allJobs.map(() => []);
  lanes.forEach(({ bars, tracks }, lane) => {
    for (const [job, start, length, track] of bars) {
      barsOf[job].push({ job, start, length, width: 0.8 / tracks, y: lane - 0.4 + 0.8 * (track + 0.5) / tracks });
    }
  });
  const traces = byColor(allJobs, selected).map(({ color, members }) => {
    const bars = members.flatMap((job) => barsOf[job]);
    const isCrowded = allJobs.length > 100 * lanes.length;  // white edges would cover such thin bars
    return {
      type: "bar", orientation: "h", base: bars.map((bar) => bar.start / unitSeconds),
      x: bars.map((bar) => bar.length / unitSeconds), y: bars.map((bar) => bar.y), width: bars.map((bar) => bar.width),
      customdata: bars.map((bar) => bar.job), hoverinfo: "text",
      hovertext: bars.map((bar) => `${describe(bar.job)}<br>${format(bar.length)} s`),
      marker: { color, line: { color: "white", width: isCrowded ? 0 : 1 } },
    };
  });
  const label = ({ name, busy }) => plain(shorten(name, 40)) + (busy === null ? "" : ` · ${percent(busy)}`);
  return [traces, layoutWith(
    { title: { text: `${unit} since the first start`, standoff: 8 }, rangemode: "tozero" },
    {
      tickvals: lanes.map((_, lane) => lane), ticktext: lanes.map(label), range: [lanes.length - 0.5, -0.5],
      showgrid: false, fixedrange: true, ticklabelstandoff: 6,
    },
    { barmode: "overlay" },
  )];
}
