// The top of the page: the winner with its overrides, the verdict, and how the sweep went.

const MOST_WINNERS = 20;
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

function showAnswer() {
  const { title, winners, shared, verdicts } = data.answer;
  document.title = find("h1").textContent = `Sweep ${data.name}`;
  find("#written").textContent = `Written ${data.written}${data.isLive ? ", while the sweep was still running" : ""}`;
  find("#answer h2").textContent = title;
  find("#winners").append(...winners.slice(0, MOST_WINNERS).map((winner) => winnerView(winner, shared)));
  if (winners.length > MOST_WINNERS) find("#winners").append(note("For the rest of the front, filter by best=true."));
  if (!winners.length && problems.length) {
    const [{ kind, cause, jobs: rows }] = problems;
    const summary = `${plural(rows.length, "job")} ${kind}: ${cause} `;
    find("#winners").append(element("p", {}, summary, problemLink(0, "Details")));
  }
  find("#shared").hidden = !shared;
  find("#shared code").textContent = shared;
  find("#verdict").append(...verdicts.map(verdictView));
  find("#advice").textContent = data.advice.join(" ");
  find("#warnings").append(...data.warnings.map((sentence) => element("p", {}, sentence)));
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
  const counts = data.counts.map(([status, count]) => withDot(STATUS_COLORS.get(status), `${count} ${status}`));
  for (const kind of ["stalled", "retried"]) {
    const count = new Set(problems.flatMap((entry) => (entry.kind === kind ? entry.jobs : []))).size;
    if (count) counts.push(element("a", { href: "#problems" }, `${count} ${kind}`));
  }
  if (data.superseded) counts.push(element("div", {}, `${data.superseded} more that later runs have superseded`));
  find("#totals").append(card("Jobs", jobs.rows.length.toLocaleString("en"), ...counts));
  if (data.timeline?.busy != null) {
    const { busy, duration } = data.timeline;
    find("#totals").append(card("Duration", duration, element("a", { href: "#timeline" }, `${percent(busy)} busy`)));
  }
}
