// The top of the page: the winner with its overrides, the verdict, and how the sweep went.

const MOST_WINNERS = 20;
const MOST_NOT_FINITE = 5;
const CONCLUSION = /(the lead is real|it is tied|noise was not measured)/;

function verdictView(sentence) {
  return element("p", {}, ...sentence.split(CONCLUSION).map((part, at) => (at % 2 ? element("b", {}, part) : part)));
}

function winnerView({ name, scores, overrides }, shared) {
  const all = `${overrides} ${shared}`.trim();
  const figures = scores.map(([label, score]) => element("span", {}, element("strong", {}, score), ` ${label}`));
  return element(
    "div",
    { className: "winner" },
    element("p", { className: "scores" }, ...figures, element("span", { className: "note" }, name)),
    all &&
      element(
        "div",
        { className: "overrides" },
        element("code", {}, overrides),
        overrides && copyButton(overrides),
        shared && copyButton(all, "Copy with shared"),
      ),
  );
}

function currentAnswer() {
  if (!isOwnGoal()) return goal.choice.answers[goal.direction];
  const isOpen = data.choices.length && !data.answer.hasObjective;
  return isOpen
    ? { ...data.answer, title: "The sweep has no objective. Choose a result to see which is best" }
    : data.answer;
}

function showAnswer() {
  const { title, winners, verdicts } = currentAnswer();
  find("#answer h2").textContent = title + (data.isLive && winners.length ? ", so far" : "");
  const views = winners.slice(0, MOST_WINNERS).map((winner) => winnerView(winner, data.answer.shared));
  if (winners.length > MOST_WINNERS) views.push(note("For the rest of the front, filter by best=true."));
  if (!winners.length && !data.choices.length && problems.length) {
    const [{ kind, cause, jobs: rows }] = problems;
    views.push(element("p", {}, `${plural(rows.length, "job")} ${kind}: ${cause} `, problemLink(0, "Details")));
  }
  find("#winners").replaceChildren(...views);
  find("#verdict").replaceChildren(...verdicts.map(verdictView));
}

function notFiniteNote({ names, kind, jobs: rows }) {
  const labels = listSome(rows.map((row) => jobs.rows[row].label));
  const what = kind === "NaN" ? kind : "an infinite value";
  return `Job${rows.length > 1 ? "s" : ""} ${labels} ended with ${what} in ${listSome(names, 4)}.`;
}

function setUpAnswer() {
  document.title = find("h1").textContent = `Sweep ${data.name}`;
  find("#written").textContent = `Written ${data.written}${data.isLive ? ", while the sweep was still running" : ""}`;
  find("#shared").hidden = !data.answer.shared;
  find("#shared code").textContent = data.answer.shared;
  find("#advice").textContent = data.advice.join(" ");
  const warnings = [...data.warnings, ...data.notFinite.slice(0, MOST_NOT_FINITE).map(notFiniteNote)];
  find("#warnings").append(...warnings.map((sentence) => element("p", {}, sentence)));
  onChange(["goal"], showAnswer);
}

function showTotals() {
  const card = (label, figure, ...details) =>
    element(
      "div",
      { className: "card" },
      note(label),
      element("strong", {}, figure),
      element("div", { className: "note" }, ...details),
    );
  const isDone = (row) => jobs.rows[row].status === "done";
  const broken = new Set(data.notFinite.flatMap((entry) => entry.jobs.filter(isDone))).size;
  const kinds = [...new Set(data.notFinite.filter((entry) => entry.jobs.some(isDone)).map(({ kind }) => kind))];
  const count = (number, label, status) => (number ? [withDot(STATUS_COLORS.get(status), `${number} ${label}`)] : []);
  const counts = data.counts.flatMap(([status, number]) =>
    status === "done"
      ? [...count(number - broken, status, status), ...count(broken, `done, but ${kinds.join(" or ")}`, "failed")]
      : count(number, status, status),
  );
  for (const kind of ["stalled", "retried"]) {
    const { size } = new Set(problems.flatMap((entry) => (entry.kind === kind ? entry.jobs : [])));
    if (size) counts.push(element("a", { href: "#problems" }, `${size} ${kind}`));
  }
  if (data.superseded) counts.push(element("div", {}, `${data.superseded} more that later runs have superseded`));
  find("#totals").append(card("Jobs", jobs.rows.length.toLocaleString("en"), ...counts));
  if (data.timeline?.busy != null) {
    const { busy, duration } = data.timeline;
    find("#totals").append(card("Duration", duration, element("a", { href: "#timeline" }, `${percent(busy)} busy`)));
  }
}
