// The browser of responses. They wait in <template> elements, already escaped, and are only ever cloned.
(() => {
  const form = document.querySelector("#filters");
  if (!form) return;
  const filters = form.elements;
  const distinct = (values) => [...new Set(values)];
  const examples = [...document.querySelectorAll("template.example")].map((template) => {
    const responses = [...template.content.querySelectorAll("article")];
    return {
      ...template.dataset,
      statement: template.content.querySelector(".problem"),
      text: template.content.textContent.toLowerCase(),
      responses,
      times: distinct(responses.map((response) => response.dataset.when)),
    };
  });
  const at = (example, when) => example.responses.filter((response) => response.dataset.when === when);
  const stageOf = (when) => when.replace(/, step \d+$/, "");
  let chosen = null;

  function make(tag, properties, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function marked(element, response) {
    element.dataset.verdict = response.dataset.verdict;
    element.title = `${response.dataset.when}: ${response.dataset.verdict}`;
    return element;
  }

  // Untrained models seldom answer at all, so the first trained stage is the more telling start.
  function early(example) {
    return example.times.length > 2 && example.times[0] === "base" ? example.times[1] : example.times[0];
  }

  function change(example) {
    const accuracy = (when) =>
      at(example, when).filter((response) => response.dataset.verdict === "correct").length / at(example, when).length;
    return { 1: "improved", "-1": "worsened" }[Math.sign(accuracy(example.times.at(-1)) - accuracy(early(example)))];
  }

  // The first response to the problem that passes every filter, if one does.
  function match(example) {
    const { source, when, verdict, shape, search } = filters;
    if (source.value && source.value !== example.source) return undefined;
    if (filters.change.value && filters.change.value !== change(example)) return undefined;
    if (!example.text.includes(search.value.trim().toLowerCase())) return undefined;
    const time = when.value ? example.times.find((each) => stageOf(each) === when.value) : example.times.at(-1);
    return at(example, time).find(
      ({ dataset }) => (!verdict.value || verdict.value === dataset.verdict) && dataset.shape.includes(shape.value),
    );
  }

  function pane(example, first, label) {
    const times = make("select", { ariaLabel: label }, ...example.times.map((when) => new Option(when, when)));
    const samples = make("span", { className: "samples" });
    const body = make("div", {});
    function display(response) {
      const buttons = at(example, response.dataset.when).map((other) => {
        const properties = { ariaPressed: other === response, onclick: () => display(other) };
        return marked(make("button", properties, other.dataset.sample), other);
      });
      times.value = response.dataset.when;
      samples.replaceChildren("sample", ...buttons);
      body.replaceChildren(response.cloneNode(true));
    }
    times.onchange = () => display(at(example, times.value)[0]);
    display(first);
    return make("div", { className: "card pane" }, make("div", { className: "controls" }, times, samples), body);
  }

  function show(example) {
    chosen = example;
    for (const each of examples) each.button.ariaPressed = each === example;
    const view = document.querySelector("#chosen");
    if (!example) return view.replaceChildren();
    const response = match(example);
    const panes = [pane(example, response, "Stage of the response")];
    if (filters.beside.checked && example.times.length > 1) {
      const { when } = response.dataset;
      const other = when === early(example) || when === example.times[0] ? example.times.at(-1) : early(example);
      const beside = pane(example, at(example, other)[0], "Stage to compare with");
      panes.splice(example.times.indexOf(other) < example.times.indexOf(when) ? 0 : 1, 0, beside);
    }
    view.replaceChildren(example.statement.cloneNode(true), make("div", { className: "panes" }, ...panes));
  }

  function update() {
    const passing = examples.filter(match);
    document.querySelector("#count").textContent = `${passing.length} of ${examples.length} problems`;
    document.querySelector("#problems").replaceChildren(...passing.map((example) => make("li", {}, example.button)));
    const branching = passing.find((example) => match(example).dataset.shape === "parallel");
    show(passing.includes(chosen) ? chosen : (branching ?? passing[0]));
  }

  for (const example of examples) {
    const dots = example.times.map((when) => make("span", {}, ...at(example, when).map((r) => marked(make("i", {}), r))));
    const source = example.times.length > 1 ? example.source : example.times[0];
    const note = make("small", {}, make("span", { className: "dots" }, ...dots), source);
    example.button = make("button", { onclick: () => show(example) }, make("span", {}, example.title), note);
  }
  const offer = (select, values) => select.append(...distinct(values).map((value) => new Option(value, value)));
  offer(filters.source, examples.map((example) => example.source));
  offer(filters.when, examples.flatMap((example) => example.times.map(stageOf)));
  offer(filters.verdict, examples.flatMap((example) => example.responses.map(({ dataset }) => dataset.verdict)).sort());
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  update();
})();
