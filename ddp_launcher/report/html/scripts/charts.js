// What all charts share: when plotly draws them, their look, and their keys.

const REDRAW_DELAY_MS = 150; // so that typing, or clicking several rows, is not held up by drawing
const charts = new Map();
let drawTimer;

// Plotly reads some HTML in its labels, so users' text must pass through here.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
// Lines of at most `width` letters, which end at a separator where they can.
const wrapped = (text, width) =>
  (text.match(new RegExp(`.{1,${width}}$|.{0,${width - 1}}[/._ ]|.{${width}}`, "gsu")) ?? []).map(plain).join("<br>");
const axisTitle = (text) => ({ text: wrapped(text, 30), standoff: 6 });
// A short range of whole numbers, such as steps or jobs, would get ticks between them.
const wholeTick = (numbers) =>
  numbers.every((each) => Number.isInteger(each) && Math.abs(each - numbers[0]) < 8) ? 1 : undefined;
// Plotly's `opacity` would have each point blended on its own, which is slower to paint.
const faint = (color, alpha = 0.6) => `rgba(${color.match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;

// A chart is drawn once it is near the screen, so that a sweep with many parameters opens as quickly as any.
const watcher = new IntersectionObserver(
  (entries) => {
    for (const entry of entries) if (charts.has(entry.target)) charts.get(entry.target).isNear = entry.isIntersecting;
    drawSoon(0);
  },
  { rootMargin: "100px" },
);

// `make` gives plotly's traces and layout, `describe` a point's label, and `rowOf` the row that a click chooses.
// `listen` is one of pointer.js.
function addChart(section, caption, { make, describe, listen, rowOf = (point) => point.customdata }) {
  const target = element("div", { className: "chart", "aria-busy": true });
  find(`${section} .charts`).append(element("figure", {}, element("figcaption", {}, caption), target));
  charts.set(target, { section, make, describe, listen, rowOf, view: 0, isNear: false, isDrawn: false });
  watcher.observe(target);
}

function removeCharts(section) {
  for (const [target, chart] of charts) {
    if (chart.section !== section) continue;
    watcher.unobserve(target);
    charts.delete(target);
    Plotly.purge(target);
    target.parentElement.remove();
  }
}

function redraw(section) {
  for (const [target, chart] of charts) if (chart.section === section) target.setAttribute("aria-busy", true);
  drawSoon(REDRAW_DELAY_MS);
}

function drawSoon(delayMs) {
  clearTimeout(drawTimer);
  drawTimer = setTimeout(drawNext, delayMs);
}

// A chart is `aria-busy` until it is up to date. They are drawn one at a time, so that clicks and keys get through.
function drawNext() {
  const [target, chart] = [...charts].find(([each, { isNear }]) => isNear && each.matches("[aria-busy=true]")) ?? [];
  if (!chart) return;
  target.setAttribute("aria-busy", false);
  drawSoon(0);
  const [traces, layout] = chart.make();
  const config = {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [["zoom2d", "pan2d", "autoScale2d", "toImage"]],
    doubleClick: "autosize", // not the range of the first drawing, which had other rows
  };
  target.style.height = `${layout.height}px`;
  // The reader's zoom is kept until the rows change, or the vertical axis changes its meaning.
  const uirevision = JSON.stringify([chart.view, layout.yaxis.type, layout.yaxis.title]);
  Plotly.react(
    target,
    traces.map((trace) => ({ hoverinfo: "none", ...trace })),
    { ...layout, uirevision },
    config,
  );
  if (!chart.isDrawn) chart.listen(target, chart);
  chart.isDrawn = true;
}

// Other rows may lie outside a zoom. A row that was clicked in a chart does not, so that chart keeps its zoom.
onChange(["table", "rows", "choice"], () => {
  for (const chart of charts.values()) if (!chart.isClicked) chart.view++;
});

// Each entry is a sign, its colour and what it means.
function showKey(section, entries) {
  const views = [...new Map(entries.map((entry) => [String(entry), entry])).values()].map(([sign, color, text]) => {
    const mark = element("b", { "aria-hidden": true }, sign);
    mark.style.color = color;
    return element("span", {}, mark, text);
  });
  find(`${section} .key`).replaceChildren(...views);
}

// The rows that have no colour of their own, in groups from the bottom layer up: by status, and the best on top.
function backgroundGroups(rows, labelled) {
  const { table } = state;
  const groups = new Map([...STATUS_COLORS.keys(), "best"].map((name) => [name, []]));
  for (const row of rows)
    if (!labelled.has(row)) groups.get(table.rows[row].isBest ? "best" : table.rows[row].status).push(row);
  return [...groups]
    .filter(([, members]) => members.length)
    .map(([name, members]) => ({
      name,
      members,
      isBest: name === "best",
      color: labelled.size ? DIMMED_COLOR : (STATUS_COLORS.get(name) ?? BEST_COLOR),
    }));
}

function layoutWith(xaxis, yaxis, more) {
  const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, exponentformat: "e" };
  // Between the powers of ten, plotly would write a tick's first digit alone. Whole labels need fewer ticks.
  const logTicks = ({ type }) => (type === "log" ? { tickformat: ".6~g", nticks: 3 } : {});
  return {
    xaxis: { ...axis, ...logTicks(xaxis), ...xaxis },
    yaxis: { ...axis, ...logTicks(yaxis), ...yaxis },
    margin: { l: 44, r: 8, t: 6, b: 40 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#4b5563" },
    showlegend: false,
    hovermode: "closest",
    ...more,
  };
}
