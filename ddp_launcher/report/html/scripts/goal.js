// The result that verdicts are about, and its direction. What the sweep does not give, only the reader may choose.

const DIRECTIONS = { "": "choose which is better", minimize: "lower is better", maximize: "higher is better" };
// `choice` is one of choices.py. Without one, the page has the sweep's own answer, such as a Pareto front.
const goal = { choice: undefined, direction: "" };
const chosenDirections = new Map();

const isOwnGoal = () => !goal.choice || String(jobs.objectives) === goal.choice.name;
const goalColumn = () => (state.table === configs ? goal.choice?.amongMeans : goal.choice?.name);

function setGoal(choice, direction = chosenDirections.get(choice) ?? choice?.direction ?? "") {
  Object.assign(goal, { choice, direction });
  chosenDirections.set(choice, direction);
  announce("goal");
}

// The same two menus stand wherever a verdict does.
function addGoalMenus(place, hasDefault) {
  const option = ([value, text]) => element("option", { value }, text);
  const none = [-1, jobs.objectives.length > 1 ? "all objectives" : "choose a result"];
  const names = data.choices.map(({ name }, at) => [at, name]);
  const result = element("select", { "aria-label": "Result" }, ...(hasDefault ? names : [none, ...names]).map(option));
  const direction = element("select", { "aria-label": "Direction" }, ...Object.entries(DIRECTIONS).map(option));
  result.onchange = () => setGoal(data.choices[result.value]);
  direction.onchange = () => setGoal(goal.choice, direction.value);
  onChange(["goal"], () => {
    result.value = data.choices.indexOf(goal.choice);
    Object.assign(direction, {
      value: goal.direction,
      hidden: !goal.choice,
      disabled: Boolean(goal.choice?.direction),
    });
  });
  place.append(element("label", {}, "Judge by ", result), direction);
}

function setUpGoal() {
  const only = data.choices.length === 1 && !jobs.objectives.length ? data.choices[0] : undefined;
  const first = data.choices.find(({ name }) => String(jobs.objectives) === name) ?? only;
  if (data.choices.length) document.querySelectorAll(".goal").forEach((place) => addGoalMenus(place, Boolean(first)));
  setGoal(first);
}
