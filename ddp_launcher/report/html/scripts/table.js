// The table, a page of rows at a time, with its filter box and its keys.

const PAGE_ROWS = 100;
const ROW_KEYS = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };
const PAGE_STEPS = { "#previous": -PAGE_ROWS, "#next": PAGE_ROWS };

const alignment = (name) => (state.table.columns.get(name).cells.some(isNumber) ? "number" : "");

function showHeadings() {
  const { table } = state;
  find("#rows thead tr").replaceChildren(
    ...table.shown.map((name) => {
      const onclick = () => {
        const isAscending = table.sort?.name === name && table.sort.direction === "ascending";
        arrange({ sort: { name, direction: isAscending ? "descending" : "ascending" } });
      };
      return element("th", { className: alignment(name), scope: "col" }, element("button", { onclick }, name));
    }),
  );
  find("#filter").value = table.filter;
  const examples = table.rows.length ? table.swept.map((name) => `${name}=${exactText(table.cell(0, name))}`) : [];
  find("#filter").placeholder = `Filter, such as ${examples.find((each) => each.length < 17) ?? "status=done"}`;
}

function cellView(row, name, className) {
  const { table } = state;
  const column = table.columns.get(name);
  const cell = column.cells[row];
  if (name === table.shown[0]) {
    const box = element("input", { type: "checkbox", "aria-label": `Compare ${table.rows[row].name}` });
    return element("td", { title: exactText(cell) }, box, table.rows[row].label);
  }
  if (name === "status") {
    const { status, jobs: jobRows } = table.rows[row];
    return element("td", {}, withDot(STATUS_COLORS.get(status), cell), ...problemLinks(jobRows));
  }
  const label = printedText(column, row);
  return element("td", { className: label.length > LONGEST_CELL ? "long" : className, title: exactText(cell) }, label);
}

function rowView(row, alignments) {
  const { table } = state;
  const view = element("tr", { className: table.rows[row].isBest ? "best" : "" });
  view.append(...table.shown.map((name, at) => cellView(row, name, alignments[at])));
  view.dataset.row = row;
  view.onclick = ({ target, detail: clicks }) => {
    // A drag that selects text chooses nothing. A double click on a word undoes what its first click did.
    const isChoice = target.matches("input") || clicks === 2 || (clicks < 2 && getSelection().isCollapsed);
    if (isChoice && !target.matches("a")) toggleChosen(row);
  };
  return view;
}

function turnTo(first) {
  const { table } = state;
  const rows = table.matching.slice(first, first + PAGE_ROWS);
  const alignments = table.shown.map(alignment);
  find("#rows tbody").replaceChildren(...rows.map((row) => rowView(row, alignments)));
  for (const [at, name] of table.shown.entries()) {
    const direction = table.sort?.name === name ? table.sort.direction : "none";
    find("#rows thead tr").cells[at].setAttribute("aria-sort", direction);
  }
  const hasPages = table.matching.length > PAGE_ROWS;
  const range = hasPages ? `${first + 1}–${first + rows.length} of ` : "";
  find("#range").textContent = table.hint || range + plural(table.matching.length, table.noun);
  for (const [selector, step] of Object.entries(PAGE_STEPS)) {
    const hasPage = first + step >= 0 && first + step < table.matching.length;
    Object.assign(find(selector), { hidden: !hasPages, onclick: () => hasPage && turnTo(first + step) });
    find(selector).setAttribute("aria-disabled", !hasPage); // a button that is really disabled would lose the focus
  }
  find("#rows .scroll").scrollTop = 0;
  makeTabStop(find("#rows tbody tr"));
  markChosen();
}

// Rows are changed in place, so that they keep the focus and any selected text.
function markChosen() {
  const labelled = labelledRows();
  for (const view of find("#rows tbody").rows) {
    const row = Number(view.dataset.row);
    view.querySelector("input").checked = view.classList.toggle("chosen", state.table.chosen.has(row));
    view.style.setProperty("--own", labelled.get(row)?.color ?? null);
  }
}

// Tab stops at one row, and the arrow keys move between rows.
function makeTabStop(view) {
  for (const control of find("#rows tbody").querySelectorAll("input, a")) {
    control.tabIndex = view.contains(control) ? 0 : -1;
  }
}

function onRowKey(event) {
  if (event.key === "Enter" && event.target.matches("input")) event.target.click();
  if (!(event.key in ROW_KEYS)) return;
  event.preventDefault();
  const { rows } = find("#rows tbody");
  const to = event.target.closest("tr").sectionRowIndex + ROW_KEYS[event.key];
  rows[Math.max(0, Math.min(to, rows.length - 1))].querySelector("input").focus();
}

function setUpTable() {
  for (const table of configs ? [configs, jobs] : []) {
    const radio = element("input", { type: "radio", name: "table", onchange: () => showTable(table) });
    onChange(["table"], () => (radio.checked = table === state.table));
    find("#tables").append(element("label", {}, radio, plural(table.rows.length, table.noun)));
  }
  find("#filter").oninput = ({ target }) => filterBy(target.value);
  find("#rows tbody").onkeydown = onRowKey;
  find("#rows tbody").addEventListener("focusin", ({ target }) => makeTabStop(target.closest("tr")));
  onChange(["table"], () => {
    const { over, noun } = state.table;
    find("#rows .bar .note").textContent =
      `${over ? `Means over ${over.join(", ")}. ` : ""}Click ${noun}s to compare them.`;
    showHeadings();
  });
  onChange(["table", "rows"], () => turnTo(0));
  onChange(["choice"], markChosen);
}
