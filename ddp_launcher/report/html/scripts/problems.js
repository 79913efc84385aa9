// Failures, retries and stalls, each with its report, and the links that lead to them from a row.

const FIRST_PROBLEMS = 20;
const STALL_NOTE = data.isLive
  ? "For each rank's lines now, run hydra-ddp stacks on the sweep's folder."
  : "The sweep was killed while this lasted.";
const problems = data.problems.entries;
const problemsOfJob = jobs.rows.map(() => []);
problems.forEach((problem, at) => problem.jobs.forEach((job) => problemsOfJob[job].push(at)));

function problemLink(at, text) {
  const { kind, cause } = problems[at];
  const onclick = ({ target }) => openProblem(at, target);
  return element("a", { href: `#problem-${at}`, className: kind, title: cause, onclick }, text);
}

// A link to the first problem of each kind that these jobs have.
function problemLinks(jobRows) {
  const firstOfKind = new Map();
  for (const at of jobRows.flatMap((job) => problemsOfJob[job]).sort((a, b) => a - b)) {
    if (!firstOfKind.has(problems[at].kind)) firstOfKind.set(problems[at].kind, at);
  }
  return [...firstOfKind].map(([kind, at]) => problemLink(at, ["stalled", "retried"].includes(kind) ? kind : "why?"));
}

function problemView({ kind, cause, report, file, jobs: rows }, at) {
  const numbers = rows.map((job) => jobs.rows[job].label);
  const who =
    numbers.length > 5 ? plural(numbers.length, "job") : `job${numbers.length > 1 ? "s" : ""} ${numbers.join(", ")}`;
  const summary = element(
    "summary",
    { id: `problem-${at}` },
    element("b", { className: kind }, `${who} ${kind}`),
    " ",
    cause,
  );
  const view = element("details", { hidden: at >= FIRST_PROBLEMS }, summary);
  const fill = () =>
    view.append(
      element(
        "div",
        {},
        numbers.length > 5 && note(`Jobs ${numbers.join(", ")}`),
        report.length && element("pre", {}, report.map((piece) => data.problems.pieces[piece]).join("")),
        note(file ? `See ${file} in the sweep's folder.` : STALL_NOTE),
      ),
    );
  view.addEventListener("toggle", fill, { once: true });
  return view;
}

// The link itself then scrolls there. The browser's Back scrolls to the row again, and this returns the focus too.
function openProblem(at, link) {
  Object.assign(find(`#problem-${at}`).parentElement, { hidden: false, open: true });
  const before = location.hash;
  window.onhashchange = () => location.hash === before && link.focus();
}

function showProblems() {
  find("#problems").hidden = !problems.length;
  const views = problems.map(problemView);
  const more = find("#problems button");
  for (const view of views) more.before(view);
  more.hidden = problems.length <= FIRST_PROBLEMS;
  more.textContent = `Show all ${problems.length}`;
  more.onclick = () => {
    for (const view of views) view.hidden = false;
    more.hidden = true;
    views[FIRST_PROBLEMS].firstChild.focus();
  };
}
