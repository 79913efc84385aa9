// What all charts share: when plotly draws them, their look, and the label under the pointer.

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
function addChart(section, caption, { make, describe, rowOf = (point) => point.customdata }) {
  const target = element("div", { className: "chart", "aria-busy": true });
  find(`${section} .charts`).append(element("figure", {}, element("figcaption", {}, caption), target));
  charts.set(target, { section, make, describe, rowOf, isNear: false, isDrawn: false });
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
  // The reader's zoom is kept until the vertical axis changes its meaning.
  const uirevision = JSON.stringify([layout.yaxis.type, layout.yaxis.title]);
  Plotly.react(
    target,
    traces.map((trace) => ({ hoverinfo: "none", ...trace })),
    { ...layout, uirevision },
    config,
  );
  if (!chart.isDrawn) listenToPointer(target, chart);
  chart.isDrawn = true;
}

function listenToPointer(target, chart) {
  target.on("plotly_hover", ({ points, event }) => showTip(chart.describe(points[0]), event));
  target.on("plotly_unhover", hideTip);
  target.on("plotly_click", ({ points }) => {
    const row = chart.rowOf(points[0]);
    if (row !== null) toggleChosen(row);
  });
}

// Plotly cuts its own label off, or leaves it out, where it does not fit into the chart. Ours may use the window.
function showTip(lines, { clientX, clientY }) {
  const tip = find("#tip");
  const gap = 12;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  tip.hidden = false;
  const place = (pointer, size, room) =>
    Math.max(0, pointer + gap + size <= room ? pointer + gap : pointer - gap - size);
  tip.style.left = `${place(clientX, tip.offsetWidth, document.documentElement.clientWidth)}px`;
  tip.style.top = `${place(clientY, tip.offsetHeight, document.documentElement.clientHeight)}px`;
}

const hideTip = () => (find("#tip").hidden = true);
addEventListener("scroll", hideTip);

function describeSettings(table, row) {
  const names = table.swept.filter((name) => name !== "job" && table.cell(row, name) !== null);
  return names.map((name) => `${name} = ${roundedText(table.cell(row, name))}`);
}

function describeRow(table, row) {
  const results = table.results
    .slice(0, Math.max(2, table.objectives.length))
    .filter((name) => table.cell(row, name) !== null);
  return [...describeSettings(table, row), ...results.map((name) => `${name}: ${resultText(table, row, name)}`)];
}

const rowTitle = (row) => `${state.table.rows[row].name}, ${state.table.cell(row, "status")}`;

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
  return {
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
    margin: { l: 44, r: 8, t: 6, b: 40 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#4b5563" },
    showlegend: false,
    hovermode: "closest",
    ...more,
  };
}
