// The compared rows side by side: the settings in which they differ, their results and their overrides.

// In long texts such as paths, the parts that differ are marked.
function settingViews(rows, name) {
  const texts = rows.map((row) => exactText(state.table.cell(row, name)));
  const stretchesOf = sharedStretches([...new Set(texts)]);
  return texts.map((text) => {
    const stretches = stretchesOf(text);
    if (!stretches.some((each) => each.isShared)) return text;
    return element(
      "span",
      {},
      ...stretches.map((each) => (each.isShared ? each.text : element("mark", {}, each.text))),
    );
  });
}

// `status` judges the jobs that it is given, by the objective if there is one.
function pairCommand(rows) {
  const numbers = rows.flatMap((row) => configs.rows[row].jobs.map((job) => jobs.rows[job].label));
  const quoted = (text) => (/^[\w./,-]+$/.test(text) ? text : `'${text.replaceAll("'", String.raw`'\''`)}'`);
  const order = `--sort ${quoted(goalColumn())}${goal.direction === "maximize" ? " --descending" : ""}`;
  return `hydra-ddp status . --mean-over ${quoted(configs.over.join())} --where job=${numbers} ${order}`;
}

// Which of two rows is ahead, by how much, and how sure that is.
function pairViews(rows) {
  const { table } = state;
  if (table.rows[rows[0]].cell !== table.rows[rows[1]].cell) {
    return [note("No verdict: they belong to two searches, and what sets those apart is no merit of a config.")];
  }
  if (!goal.direction) return [note("To see which is ahead, choose a result and its direction.")];
  const sentence = goal.choice.answers[goal.direction].pairs?.[[...rows].sort((a, b) => a - b)];
  const caveat = "This tests the two alone. If you picked them for their results, a lead is less sure than it says.";
  if (table === configs && sentence) return [verdictView(sentence), note(caveat)];
  const valueOf = (row) => table.cell(row, goalColumn());
  const lacking = rows.find((row) => table.rows[row].status !== "done" || !isNumber(valueOf(row)));
  if (lacking !== undefined) {
    return [element("p", {}, `No verdict: ${table.rows[lacking].name} did not finish with a finite ${goalColumn()}.`)];
  }
  const sign = goal.direction === "minimize" ? 1 : -1;
  const [first, second] = [...rows].sort((a, b) => sign * (valueOf(a) - valueOf(b)));
  const lead = roundedText(Number(Math.abs(valueOf(first) - valueOf(second)).toPrecision(3)));
  const [name, other] = [first, second].map((row) => table.rows[row].name);
  const opening = `In ${goalColumn()}, ${lead === "0" ? `${name} and ${other} are level` : `the lead of ${name} over ${other} is ${lead}`}`;
  if (table === jobs) return [verdictView(`${opening}. These are single runs, so noise was not measured.`)];
  const tooMany = `${opening}. The sweep has too many pairs for the page to hold a test of each.`;
  if (data.answer.hasObjective && !jobs.objectives.includes(goal.choice.name)) return [verdictView(tooMany)];
  const command = pairCommand(rows);
  return [
    verdictView(`${tooMany} In the sweep's folder, this tests these two:`),
    element("div", { className: "overrides" }, element("code", {}, command), copyButton(command)),
  ];
}

function showComparison() {
  const { table } = state;
  const labelled = labelledRows();
  const rows = [...labelled.keys()];
  find("#comparison").hidden = !(table.chosen.size || (table.filter.trim() && rows.length > 1));
  if (find("#comparison").hidden) return;
  find("#pair").hidden = rows.length !== 2 || !data.choices.length;
  find("#pair > div").replaceChildren(...(find("#pair").hidden ? [] : pairViews(rows)));
  const line = (className, name, views) =>
    element(
      "tr",
      { className },
      element("th", { scope: "row" }, name),
      ...views.map((view) => element("td", {}, view)),
    );
  const settings = rows.length > 1 ? differingSettings(rows) : table.settings;
  const results = table.results.filter((name) => rows.some((row) => table.cell(row, name) !== null));
  const heads = rows.map((row) =>
    element("th", { scope: "col" }, withDot(labelled.get(row).color, table.rows[row].name)),
  );
  find("#comparison thead tr").replaceChildren(element("td", {}), ...heads);
  find("#comparison tbody").replaceChildren(
    ...settings.map((name) => line("setting", name, settingViews(rows, name))),
    line(
      "status",
      "status",
      rows.map((row) => table.cell(row, "status")),
    ),
    ...results.map((name) =>
      line(
        "result",
        name,
        rows.map((row) => resultText(table, row, name)),
      ),
    ),
    line(
      "",
      "overrides",
      rows.map((row) => table.rows[row].overrides && copyButton(table.rows[row].overrides)),
    ),
  );
  find("#comparison .note").textContent =
    rows.length === 1
      ? `Choose more ${table.noun}s to see where they differ.`
      : settings.length
        ? "Only the settings that differ are listed."
        : "Their settings are the same.";
  find("#clear").hidden = !table.chosen.size;
}

function setUpComparison() {
  find("#clear").onclick = ({ detail: clicks }) => {
    clearChosen();
    // The button itself is gone. Who has used the keyboard needs to see where the focus went.
    find("#filter").focus({ preventScroll: clicks > 0 });
  };
  onChange(["table", "rows", "choice", "goal"], showComparison);
}
