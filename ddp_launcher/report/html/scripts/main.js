// Builds the page from the top down.

showAnswer();
showTotals();
setUpTable();
setUpComparison();
setUpCurves();
setUpParameters();
showTimeline();
showProblems();
showTable(state.table);
