// The browser of responses. They wait in <template> elements, already escaped, and are only ever cloned.
(() => {
  const form = document.querySelector("#filters");
  if (!form) return;
  const filters = form.elements;
  const ANY_STAGE = "*";
  const distinct = (values) => [...new Set(values)];
  const problems = [...document.querySelectorAll("template.example")].map((template) => {
    const read = (element) => ({ ...element.dataset, element, text: search.sourceOf(element) });
    const responses = [...template.content.querySelectorAll("article")].map(read);
    const statement = read(template.content.querySelector(".problem"));
    return { ...template.dataset, statement, responses, times: distinct(responses.map((response) => response.when)) };
  });
  const stages = distinct(problems.flatMap((problem) => (problem.times.length > 1 ? problem.times : [])));
  const at = (problem, when) => problem.responses.filter((response) => response.when === when);
  const stageOf = (when) => when.replace(/, step \d+$/, "");
  const isCorrect = (response) => response.verdict === "correct";
  const wantedChange = () => filters.other.value && filters.change.value;
  let chosen = null;
  let wanted = null; // The search, as a regular expression.

  function make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function withVerdict(element, response) {
    element.dataset.verdict = response.verdict;
    element.title = `${response.when}: ${response.verdict}`;
    return element;
  }

  function copyOf({ element }) {
    const copy = element.cloneNode(true);
    if (wanted) search.mark(copy, wanted);
    return copy;
  }

  // The responses of the compared stage that may stand beside this one. Under Change, a pair must show that change.
  function partnersOf(problem, response) {
    const others = response.when === filters.other.value ? [] : at(problem, filters.other.value);
    if (!wantedChange()) return others;
    const accuracy = (responses) => responses.filter(isCorrect).length / responses.length;
    const isLater = problem.times.indexOf(response.when) > problem.times.indexOf(filters.other.value);
    const lead = (wantedChange() === "improved") === isLater ? 1 : -1; // Its stage must be ahead, or behind.
    if (Math.sign(accuracy(at(problem, response.when)) - accuracy(others)) !== lead) return [];
    return others.filter((other) => isCorrect(response) - isCorrect(other) === lead);
  }

  function passes(problem, response) {
    const { when, verdict, shape } = filters;
    const inStage = when.value ? [ANY_STAGE, stageOf(response.when)].includes(when.value) : response.when === problem.times.at(-1);
    const hasVerdict = !verdict.value || verdict.value === response.verdict;
    const showsChange = !wantedChange() || partnersOf(problem, response).length > 0;
    return inStage && hasVerdict && response.shape.includes(shape.value) && showsChange;
  }

  // The response to show, if one passes every filter. Words that only the problem has count for all of its responses.
  function match(problem) {
    if (filters.source.value && filters.source.value !== problem.source) return undefined;
    const latestFirst = problem.times.toReversed().flatMap((when) => at(problem, when));
    const passing = latestFirst.filter((response) => passes(problem, response));
    if (!wanted) return passing[0];
    const hasWords = ({ text }) => text.search(wanted) >= 0;
    return passing.find(hasWords) ?? (hasWords(problem.statement) ? passing[0] : undefined);
  }

  // A pane's stage is one of the form's fields, so that the filters hold for what it shows, and Back restores it.
  function pane(problem, first, label, field) {
    const times = make("select", { ariaLabel: label }, ...problem.times.map((when) => new Option(when, when)));
    const samples = make("span", { className: "samples" });
    const body = make("div", {});
    function display(response) {
      const buttons = at(problem, response.when).map((other) => {
        const properties = { ariaPressed: other === response, onclick: () => display(other) };
        return withVerdict(make("button", properties, other.sample), other);
      });
      times.value = response.when;
      samples.replaceChildren("sample", ...buttons);
      body.replaceChildren(copyOf(response));
    }
    times.onchange = () => {
      field.value = stageOf(times.value);
      update();
      document.querySelector(`[aria-label="${label}"]`)?.focus();
    };
    display(first);
    return make("div", { className: "card pane" }, make("div", { className: "controls" }, times, samples), body);
  }

  function show(problem) {
    chosen = problem;
    for (const each of problems) each.button.ariaPressed = each === problem;
    const view = document.querySelector("#chosen");
    if (!problem) return view.replaceChildren();
    const response = match(problem);
    const panes = [pane(problem, response, "Stage of the response", filters.when)];
    const [partner] = partnersOf(problem, response);
    if (partner) {
      panes.push(pane(problem, partner, "Stage to compare with", filters.other));
      if (problem.times.indexOf(partner.when) < problem.times.indexOf(response.when)) panes.reverse();
    }
    view.replaceChildren(copyOf(problem.statement), make("div", { className: "panes" }, ...panes));
  }

  function update() {
    wanted = search.pattern(filters.search.value);
    filters.change.disabled = !filters.other.value;
    const passing = problems.filter(match);
    const isOneStage = wantedChange() && filters.other.value === (filters.when.value || stages.at(-1));
    const count = `${passing.length} of ${problems.length} problems`;
    document.querySelector("#count").textContent = isOneStage ? "A change needs two different stages." : count;
    document.querySelector("#problems").replaceChildren(...passing.map((problem) => make("li", {}, problem.button)));
    const branching = passing.find((problem) => match(problem).shape.startsWith("parallel"));
    show(passing.includes(chosen) ? chosen : (branching ?? passing[0]));
  }

  for (const problem of problems) {
    const dot = (response) => withVerdict(make("i", {}), response);
    const dots = problem.times.map((when) => make("span", {}, ...at(problem, when).map(dot)));
    const source = problem.times.length > 1 ? problem.source : problem.times[0];
    const note = make("small", {}, make("span", { className: "dots" }, ...dots), source);
    problem.button = make("button", { onclick: () => show(problem) }, make("span", {}, problem.title), note);
  }
  const offer = (select, values) => select.append(...distinct(values).map((value) => new Option(value, value)));
  offer(filters.source, problems.map((problem) => problem.source));
  offer(filters.when, problems.flatMap((problem) => problem.times.map(stageOf)));
  offer(filters.other, stages);
  // Untrained models seldom answer at all, so the first trained stage is the more telling start.
  const early = stages.length > 2 && stages[0] === "base" ? stages[1] : stages[0];
  for (const option of filters.other.options) option.defaultSelected = option.value === early;
  offer(filters.verdict, problems.flatMap((problem) => problem.responses.map((response) => response.verdict)).sort());
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  // After Back or a reload, the browser restores the filters' values later than this script runs, and sends no event.
  addEventListener("pageshow", () => setTimeout(update));
  update();
})();
