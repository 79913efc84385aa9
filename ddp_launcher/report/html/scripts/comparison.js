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

function showComparison() {
  const { table } = state;
  const labelled = labelledRows();
  const rows = [...labelled.keys()];
  find("#comparison").hidden = !(table.chosen.size || (table.filter.trim() && rows.length > 1));
  if (find("#comparison").hidden) return;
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
  find("#clear").onclick = () => {
    clearChosen();
    find("#filter").focus({ preventScroll: true }); // the button itself is gone
  };
  onChange(["table", "rows", "choice"], showComparison);
}
