// What the pointer is on in a chart, the label that it gets, and what a click chooses.

const REACH_PX = 20;
const OWN_REACH_PX = 8; // so near, a curve with a colour of its own wins over the dimmed ones that cross it

function chooseIn(chart, point) {
  const row = chart.rowOf(point);
  chart.isClicked = true;
  if (row !== null) toggleChosen(row);
  chart.isClicked = false;
}

function listenToPoints(target, chart) {
  target.on("plotly_hover", ({ points, event }) => showTip(chart.describe(points[0]), event));
  target.on("plotly_unhover", hideTip);
  target.on("plotly_click", ({ points }) => chooseIn(chart, points[0]));
}

// Plotly finds the nearest logged point, which between two steps often belongs to another curve.
function listenToLines(target, chart) {
  target.onmousemove = (event) => {
    const point = !event.buttons && pointOnLine(target, event);
    if (point) showTip(chart.describe(point), event);
    else hideTip();
  };
  target.onmouseleave = hideTip;
  // The point is found at the press. The second click of a double click ends the zoom, which moves the curves, and it
  // must undo what the first one chose.
  let pressed, point;
  target.addEventListener("pointerdown", (event) => ([pressed, point] = [event, pointOnLine(target, event)]), true);
  // Plotly hands a click on, but not the end of a drag. The browser may send the same click as well.
  target.onclick = ({ clientX, clientY }) => {
    if (point && Math.hypot(clientX - pressed.clientX, clientY - pressed.clientY) < OWN_REACH_PX)
      chooseIn(chart, point);
    point = null;
  };
}

// The nearer end of the line's piece that is nearest to the pointer.
function pointOnLine(target, { clientX, clientY }) {
  const area = target.querySelector(".nsewdrag").getBoundingClientRect();
  if (clientX < area.left || clientX > area.right || clientY < area.top || clientY > area.bottom) return null;
  const scale =
    ({ type, range: [low, high] }, start, end) =>
    (value) =>
      isNumber(value)
        ? start + (((type === "log" ? Math.log10(value) : value) - low) / (high - low)) * (end - start)
        : NaN;
  // In pixels from the pointer.
  const xOf = scale(target.layout.xaxis, area.left - clientX, area.right - clientX);
  const yOf = scale(target.layout.yaxis, area.bottom - clientY, area.top - clientY);
  const labelled = labelledRows();
  let nearest = { distance: REACH_PX, point: null };
  for (const { x, y, customdata: rows } of target.data.filter(({ mode }) => mode === "lines")) {
    for (let at = 0; at < x.length; at++) {
      const [left, top] = [xOf(x[at]), yOf(y[at])];
      const [width, height] = [xOf(x[at + 1]) - left, yOf(y[at + 1]) - top];
      // How far along the piece the pointer is. A point before a gap has no piece.
      const share = Math.max(0, Math.min(1, -(left * width + top * height) / (width ** 2 + height ** 2))) || 0;
      let distance = share ? Math.hypot(left + share * width, top + share * height) : Math.hypot(left, top);
      if (distance < OWN_REACH_PX && labelled.has(rows[at])) distance -= OWN_REACH_PX;
      const end = at + Math.round(share);
      if (distance < nearest.distance) nearest = { distance, point: { x: x[end], y: y[end], customdata: rows[at] } };
    }
  }
  return nearest.point;
}

// Plotly cuts its own label off, or leaves it out, where it does not fit into the chart. Ours may use the window.
function showTip(lines, { clientX, clientY }) {
  const tip = find("#tip");
  const gap = 12;
  tip.replaceChildren(...lines.filter(Boolean).map((line) => element("div", {}, line)));
  tip.hidden = false;
  const place = (pointer, size, room) =>
    Math.max(0, pointer + gap + size < room ? pointer + gap : pointer - gap - size); // sizes are rounded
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
