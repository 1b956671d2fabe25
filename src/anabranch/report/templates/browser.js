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
  const at = (problem, when) => problem.responses.filter((response) => response.when === when);
  const stageOf = (when) => when.replace(/, step \d+$/, "");
  const isCorrect = (response) => response.verdict === "correct";
  let chosen = null;
  let comparedStage = null; // The stage that the reader last picked in the pane beside the matching response.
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

  // The stage to set beside a response from `when`.
  function otherTime({ times }, when) {
    if (times.includes(comparedStage) && (comparedStage !== when || !filters.change.value)) return comparedStage;
    // Untrained models seldom answer at all, so the first trained stage is the more telling start.
    const early = times.length > 2 && times[0] === "base" ? times[1] : times[0];
    return when === early || when === times[0] ? times.at(-1) : early;
  }

  // The response to set beside this one. Under the Change filter, the two must show that change themselves.
  function partnerOf(problem, response) {
    const others = at(problem, otherTime(problem, response.when));
    if (!filters.change.value) return others[0];
    const accuracy = (responses) => responses.filter(isCorrect).length / responses.length;
    const isLater = problem.times.indexOf(response.when) > problem.times.indexOf(others[0].when);
    const lead = (filters.change.value === "improved") === isLater ? 1 : -1; // Its stage must be ahead, or behind.
    if (Math.sign(accuracy(at(problem, response.when)) - accuracy(others)) !== lead) return undefined;
    return others.find((other) => isCorrect(response) - isCorrect(other) === lead);
  }

  function passes(problem, response) {
    const { when, verdict, shape } = filters;
    const inStage = when.value ? [ANY_STAGE, stageOf(response.when)].includes(when.value) : response.when === problem.times.at(-1);
    const hasVerdict = !verdict.value || verdict.value === response.verdict;
    return inStage && hasVerdict && response.shape.includes(shape.value) && partnerOf(problem, response);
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

  function pane(problem, first, label, remember) {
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
      display(at(problem, times.value)[0]);
      remember(times.value);
      list();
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
    const panes = [pane(problem, response, "Stage of the response", (when) => (filters.when.value = stageOf(when)))];
    if (filters.beside.checked && problem.times.length > 1) {
      const partner = partnerOf(problem, response);
      panes.push(pane(problem, partner, "Stage to compare with", (when) => (comparedStage = when)));
      if (problem.times.indexOf(partner.when) <= problem.times.indexOf(response.when)) panes.reverse();
    }
    view.replaceChildren(copyOf(problem.statement), make("div", { className: "panes" }, ...panes));
  }

  function list() {
    const passing = problems.filter(match);
    document.querySelector("#count").textContent = `${passing.length} of ${problems.length} problems`;
    document.querySelector("#problems").replaceChildren(...passing.map((problem) => make("li", {}, problem.button)));
    return passing;
  }

  function update() {
    wanted = search.pattern(filters.search.value);
    const passing = list();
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
  offer(filters.verdict, problems.flatMap((problem) => problem.responses.map((response) => response.verdict)).sort());
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  // After Back or a reload, the browser restores the filters' values later than this script runs, and sends no event.
  addEventListener("pageshow", () => setTimeout(update));
  update();
})();
