// A bar for each attempt, on the devices or CPU slots that it held.

const THINNEST_PX = 3;
const MOST_NUMBERED = 300; // plotly measures each bar's text, which is slow

// The row of the shown table that an attempt belongs to. A superseded job has none, nor has a trial among finalists.
function rowOfAttempt({ row: job }) {
  const { table } = state;
  table.rowOfJob ??= new Map(table.rows.flatMap((each, row) => each.jobs.map((member) => [member, row])));
  return table.rowOfJob.get(job) ?? null;
}

// Its colour, and what that means. An attempt that did not finish keeps its status, also if its job is best or chosen.
function lookOfAttempt(attempt, labelled) {
  const { chosen, rows } = state.table;
  const row = rowOfAttempt(attempt);
  if (chosen.size && !chosen.has(row)) return [DIMMED_COLOR, "others"];
  if (attempt.row === null) return [DIMMED_COLOR, "superseded"];
  if (attempt.status !== "done") return [STATUS_COLORS.get(attempt.status), attempt.status];
  if (chosen.size) return [labelled.get(row).color, rows[row].name];
  return rows[row]?.isBest ? [BEST_COLOR, "best"] : [STATUS_COLORS.get("done"), "done"];
}

function timelineChart() {
  const { attempts, lanes, pauses, seconds } = data.timeline;
  const labelled = labelledRows();
  const [unit, unitSeconds] = seconds > 7200 ? ["hours", 3600] : seconds > 300 ? ["minutes", 60] : ["seconds", 1];
  const allBars = lanes.flatMap(({ tracks }, lane) => {
    const width = 0.8 / tracks.length;
    return tracks.flatMap((track, level) => track.map((at) => ({ at, width, y: lane - 0.4 + width * (level + 0.5) })));
  });
  const looks = attempts.map((attempt) => lookOfAttempt(attempt, labelled));
  const byColor = groupBy(allBars, ({ at }) => looks[at][0]);
  const laneHeight = lanes.length > 16 ? 16 : 28;
  const isCrowded = attempts.length > 100 * lanes.length; // white edges would cover such thin bars
  const traces = [...byColor].map(([color, bars]) => ({
    type: "bar",
    orientation: "h",
    customdata: bars.map(({ at }) => at),
    y: bars.map(({ y }) => y),
    width: bars.map(({ width }) => width),
    base: bars.map(({ at }) => attempts[at].start / unitSeconds),
    x: bars.map(({ at }) => attempts[at].seconds / unitSeconds),
    text: attempts.length > MOST_NUMBERED ? "" : bars.map(({ at }) => jobs.rows[attempts[at].row]?.label ?? ""),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    textfont: { color: "white" },
    marker: { color, line: { color: "white", width: isCrowded ? 0 : 1 } },
  }));
  // A bar of a pixel or less would vanish, so a mark of a fixed width stands on it. The rarer colours are on top.
  const shortest = (seconds * THINNEST_PX) / (find("#timeline .chart").clientWidth / 2); // labels take up to half
  const marks = [
    ...groupBy(
      allBars.filter(({ at }) => attempts[at].seconds <= shortest),
      ({ at }) => looks[at][0],
    ),
  ]
    .sort(([, some], [, others]) => others.length - some.length)
    .map(([color, bars]) => ({
      mode: "markers",
      customdata: bars.map(({ at }) => at),
      x: bars.map(({ at }) => (attempts[at].start + attempts[at].seconds / 2) / unitSeconds),
      y: bars.map(({ y }) => y),
      marker: {
        symbol: "line-ns",
        size: bars.map(({ width }) => 0.7 * width * laneHeight),
        opacity: 1,
        line: { color, width: THINNEST_PX },
      },
      cliponaxis: false,
    }));
  showKey(
    "#timeline",
    looks.map(([color, text]) => ["■", color, text]),
  );
  const names = shortLabels(
    lanes.map(({ name }) => name),
    24,
  );
  const label = ({ name, busy }) => plain(names.get(name)) + (busy === null ? "" : ` · ${percent(busy)}`);
  const shapes = pauses.map(([at]) => ({
    type: "line",
    x0: at / unitSeconds,
    x1: at / unitSeconds,
    yref: "paper",
    y0: 0,
    y1: 1,
    line: { color: "#1f2937", width: 1.5, dash: "dot" },
  }));
  return [
    [...traces, ...marks],
    layoutWith(
      { title: axisTitle(unit), rangemode: "tozero" },
      {
        tickvals: [...lanes.keys()],
        ticktext: lanes.map(label),
        range: [lanes.length - 0.5, -0.5],
        showgrid: false,
        fixedrange: true,
        ticklabelstandoff: 6,
      },
      {
        barmode: "overlay",
        uniformtext: { mode: "hide", minsize: 10 }, // a bar that is too short for its job's number has none
        shapes,
        height: 50 + lanes.length * laneHeight,
      },
    ),
  ];
}

function describeAttempt({ row, number, of, status, seconds, failure }) {
  const name = row === null ? "a job that a later run has superseded" : jobs.rows[row].name;
  const title = `${name}${of > 1 ? `, attempt ${number} of ${of}` : ""}, ${status}, ${status === "killed" ? "at least " : ""}${roundedText(seconds)} s`;
  if (row === null) return [title, failure];
  // The job's results are those of its last attempt.
  return [title, failure, ...(number === of ? describeRow(jobs, row) : describeSettings(jobs, row))];
}

function showTimeline() {
  if (!data.timeline) {
    find("#timeline .note").textContent = "No job has started.";
    return;
  }
  const { attempts, pauses, moreUnused, isIncomplete, busy, busyUntilLastStart: early } = data.timeline;
  const pauseLengths = listSome(pauses.map(([, length]) => length));
  find("#timeline .note").textContent = joinSentences(
    `${plural(attempts.length, "attempt")}. The percentages say how busy each device or CPU slot was.`,
    moreUnused && `${moreUnused} more were never used, and have no lane.`,
    early >= busy + 0.02 &&
      `Together they were ${percent(early)} busy until the last attempt started, and ${percent(busy)} overall.`,
    pauses.length && `A dotted line is a pause before a resume or requeue, which is cut out: ${pauseLengths}.`,
    isIncomplete && "An earlier release kept only each job's last attempt, so its retries and pauses count as idle.",
  );
  addChart("#timeline", "", {
    make: timelineChart,
    listen: listenToPoints,
    describe: (point) => describeAttempt(attempts[point.customdata]),
    rowOf: (point) => rowOfAttempt(attempts[point.customdata]),
  });
  addEventListener("resize", () => redraw("#timeline")); // the width decides which bars are too thin
  onChange(["table", "choice"], () => redraw("#timeline"));
}
