// Builds the page from the top down.

setUpAnswer();
showTotals();
setUpTable();
setUpComparison();
setUpCurves();
setUpParameters();
showTimeline();
showProblems();
document.querySelectorAll(".scroll").forEach(keepFocusUncovered);
showTable(state.table);
setUpGoal();
