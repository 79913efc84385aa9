// The table of winners, above all else, for a sweep with `for_each`.

if (data.paper) {
  const { head, labels, boxes, notes } = data.paper;
  const heading = (scope) => (text) => element("th", { scope }, text);
  const box = ([text, isBold, marks]) =>
    element("td", {}, element(isBold ? "b" : "span", {}, text), marks && element("sup", {}, ` ${marks}`));
  const row = (names, at) => element("tr", {}, ...names.map(heading("row")), ...boxes[at].map(box));
  find("#paper thead tr").append(...head.map(heading("col")));
  find("#paper tbody").append(...labels.map(row));
  find("#paper").append(...notes.map(note));
  find("#paper").hidden = false;
}
