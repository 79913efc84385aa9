// The page: its heading, table and failures, and when plots are drawn. Users' text is only ever set as text.

const PAGE_ROWS = 100;
const find = (selector) => document.querySelector(selector);
const ranked = new Set(data.ranked);
const bestFirst = [...ranked, ...allJobs.filter((job) => !ranked.has(job))];
const view = { jobs: bestFirst, column: null, isDescending: false, page: 0, selected: null };

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function statusLabel(status, text = status) {
  const label = element("span", { className: "status" }, text);
  label.style.setProperty("--color", COLORS[status]);
  return label;
}

const plural = (count, word) => `${count.toLocaleString("en")} ${word}${count === 1 ? "" : "s"}`;
const overridesOf = (job, names) => names.filter((name) => cellOf(job, name) !== null)
  .map((name) => `${name}=${shorten(String(cellOf(job, name)), 60)}`).join(" ");

function showHeading() {
  document.title = find("#title").textContent = `Sweep ${data.name}`;
  find("#about").textContent = [
    `Written ${data.written}${data.isLive ? ", while the sweep was still running" : ""}`,
    ...data.shared.length ? [`in all jobs: ${data.shared.join(" ")}`] : [],
    ...data.unranked ? [`not ranked, since the objective is no plain number: ${plural(data.unranked, "job")}`] : [],
  ].join(" · ");
  find("#damage").append(...data.damage.map((sentence) => element("p", {}, sentence)));
  find("#notes").append(...data.notes.map((sentence) => element("p", {}, sentence)));
  const note = (...parts) => element("span", { className: "note" }, ...parts);
  const card = (label, figure, ...detail) =>
    find("#cards").append(element("div", { className: "card" }, note(label), element("strong", {}, figure), note(...detail)));
  const best = allJobs.filter((job) => data.rows[job].isBest);
  if (data.best && data.objectives.length > 1) {
    card(data.best.title, plural(best.length, "job"));
  } else if (data.best) {
    const common = data.swept.filter((name) => best.every((job) => cellOf(job, name) === cellOf(best[0], name)));
    card(data.best.title, format(data.best.score), overridesOf(best[0], common), data.best.tied && ` (tied with ${data.best.tied})`);
  }
  card("Jobs", allJobs.length.toLocaleString("en"), ...data.counts.map(([status, count]) => statusLabel(status, `${count} ${status}`)));
  if (data.timeline?.busy != null) {
    const { busy, busyUntilLastStart: early, duration } = data.timeline;
    card("Busy", percent(busy), `of ${duration}`, early === null ? "" : `; ${percent(early)} until the last job started`);
  }
}

// Plots are drawn once they are near the screen, so that a sweep with many parameters opens as quickly as any.
const plots = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) plots.get(entry.target).isNear = entry.isIntersecting;
  drawPlots();
}, { rootMargin: "100px" });

function addPlot(section, caption, make) {
  const target = element("div", { className: "chart" });
  find(`${section} .plots`).append(element("figure", {}, element("figcaption", { title: caption }, caption), target));
  plots.set(target, { section, make, isStale: true, isNear: false, isDrawn: false });
  watcher.observe(target);
  return target;
}

function redraw(section) {
  for (const plot of plots.values()) plot.isStale ||= !section || plot.section === section;
  setTimeout(drawPlots);
}

// One at a time, so that clicks and keys are handled in between.
function drawPlots() {
  const [target, plot] = [...plots].find(([, each]) => each.isStale && each.isNear) ?? [];
  if (!plot) return;
  plot.isStale = false;
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
  const [traces, layout] = plot.make();
  Plotly.react(target, traces, { ...layout, uirevision: `${layout.yaxis.type} ${find("select").value}` }, config);
  if (!plot.isDrawn) target.on("plotly_click", ({ points }) => select(points[0].customdata));
  plot.isDrawn = true;
  setTimeout(drawPlots);
}

function select(job) {
  view.selected = view.selected === job ? null : job;
  if (view.jobs.includes(job)) view.page = Math.floor(view.jobs.indexOf(job) / PAGE_ROWS);
  showRows();
  const row = find("tr.selected"), box = find(".scroll");
  if (row && (row.offsetTop < box.scrollTop || row.offsetTop > box.scrollTop + box.clientHeight)) {
    box.scrollTop = row.offsetTop - box.clientHeight / 2;
  }
  redraw();
}

// Numbers, then text, and in either direction NaN and empty cells last.
function sortedJobs() {
  if (view.column === null) return bestFirst;
  const special = new Map([["inf", Infinity], ["-inf", -Infinity], ["nan", null]]);
  const keys = allJobs.map((job) => cellOf(job, view.column)).map((cell) => special.has(cell) ? special.get(cell) : cell);
  const kind = (key) => key === null ? 2 : isNumber(key) ? 0 : 1;
  const words = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => a === b ? 0 : isNumber(a) ? a - b : words.compare(a, b);
  return [...allJobs].sort((a, b) => kind(keys[a]) - kind(keys[b]) || compare(keys[a], keys[b]) * (view.isDescending ? -1 : 1));
}

const searchable = [];
function arrange() {
  const words = find("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const textOf = (job) => searchable[job] ??= data.columns.filter((name) => cellOf(job, name) !== null)
    .map((name) => `${name}=${format(cellOf(job, name))}`).join(" ").toLowerCase();
  view.jobs = sortedJobs().filter((job) => words.every((word) => textOf(job).includes(word)));
  turnTo(0);
}

function turnTo(page) {
  view.page = page;
  showRows();
  find(".scroll").scrollTop = 0;
}

const numeric = new Set(data.columns.filter((name) => allJobs.some((job) => isNumber(cellOf(job, name)))));
const alignment = (name) => numeric.has(name) ? "number" : "";

function showRows() {
  const first = view.page * PAGE_ROWS, shown = view.jobs.slice(first, first + PAGE_ROWS);
  find("tbody").replaceChildren(...shown.map((job) => element(
    "tr",
    { className: `${data.rows[job].isBest ? "best" : ""} ${job === view.selected ? "selected" : ""}`, onclick: () => select(job) },
    ...data.columns.map((name) => element(
      "td", { className: alignment(name), title: cellOf(job, name) ?? "" },
      name === "status" ? statusLabel(statusOf(job)) : format(cellOf(job, name)),
    )),
  )));
  find("#range").textContent = shown.length ? `${first + 1}–${first + shown.length} of ${view.jobs.length}` : "No jobs";
  find("#previous").disabled = first === 0;
  find("#next").disabled = first + PAGE_ROWS >= view.jobs.length;
}

function showTable() {
  const heads = data.columns.map((name) => element("th", { className: alignment(name), title: name }, element("button", {}, name)));
  heads.forEach((head, at) => head.onclick = () => {
    view.isDescending = view.column === data.columns[at] && !view.isDescending;
    view.column = data.columns[at];
    for (const other of heads) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", view.isDescending ? "descending" : "ascending");
    arrange();
    redraw("#curves");
  });
  find("thead tr").append(...heads);
  let typing;
  find("#filter").oninput = () => {
    arrange();
    clearTimeout(typing);
    typing = setTimeout(() => ["#curves", "#parameters"].forEach(redraw), 250);
  };
  find("#previous").onclick = () => turnTo(view.page - 1);
  find("#next").onclick = () => turnTo(view.page + 1);
  showRows();
}

function showCurves() {
  const log = find("#curves input");
  log.onchange = () => redraw("#curves");
  log.parentElement.hidden = !data.curves.length;
  find("#curves .note").textContent = !data.curves.length ? "No job has called ddp_launcher.log_metrics." : [
    allJobs.length > MOST_CURVES ? `Of the table's first ${MOST_CURVES} jobs: sort or filter it to see others.` : "",
    data.curves.some((metric) => metric.isThinned) ? "Long curves are thinned, and keep their highs and lows." : "",
  ].join(" ");
  for (const metric of data.curves) {
    addPlot("#curves", metric.name, () => curvesPlot(metric, view.jobs, view.selected, log.checked));
  }
}

function showParameters() {
  const scoreOf = (at) => (job) => data.rows[job].scores[at];
  const others = [...data.outputs, "seconds"].filter((name) => numeric.has(name) && !data.objectives.includes(name));
  const measures = [
    ...data.objectives.map((name, at) => ({ name, of: scoreOf(at) })),
    ...others.map((name) => ({ name, of: (job) => cellOf(job, name) })),
  ];
  find("#parameters").hidden = !measures.length;
  if (!measures.length) return;
  const menu = find("#parameters select"), log = find("#parameters input");
  menu.append(...measures.map(({ name }, at) => element("option", { value: at }, name)));
  menu.onchange = log.onchange = () => redraw("#parameters");
  const plot = (caption, xOf, yOf) =>
    addPlot("#parameters", caption, () => scatterPlot(xOf, yOf ?? measures[menu.value].of, view.jobs, view.selected, log.checked));
  for (const name of [...data.swept, "job"]) plot(name, (job) => cellOf(job, name));
  if (data.objectives.length > 1) {
    plot(`${data.objectives[1]} against ${data.objectives[0]}`, (job) => isNumber(scoreOf(0)(job)) ? scoreOf(0)(job) : null, scoreOf(1));
  }
}

function showTimeline() {
  find("#timeline .note").textContent = !data.timeline ? "No job has started."
    : "Each device or CPU slot that ran a job, with the share of the time that it was busy."
    + (data.timeline.hasGaps ? " Only last attempts are recorded: earlier ones, and pauses between runs, count as idle." : "");
  if (data.timeline) {
    const { length } = data.timeline.lanes;
    addPlot("#timeline", "", () => timelinePlot(view.selected)).style.height = `${54 + length * (length > 16 ? 16 : 28)}px`;
  }
}

function showFailures() {
  find("#failures").hidden = !data.failures.length;
  for (const { cause, rows, report } of data.failures) {
    const numbers = rows.map((job) => cellOf(job, "job"));
    const who = numbers.length > 5 ? plural(numbers.length, "job") : `job${numbers.length > 1 ? "s" : ""} ${numbers.join(", ")}`;
    find("#failures").append(element(
      "details", {}, element("summary", {}, element("b", {}, who), " ", cause),
      element("p", { className: "note", hidden: numbers.length <= 5 }, `Jobs ${numbers.join(", ")}`), element("pre", {}, report),
    ));
  }
}

showHeading();
showTable();
showCurves();
showParameters();
showTimeline();
showFailures();
