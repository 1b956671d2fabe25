// Asks the server for a response with `stream_paths`, and has it drawn.

import { adviceOn } from "./advice.js";
import { Drawing, arrange, drawCandidates, element, tallyCard, visible } from "./drawing.js";

const CANDIDATES = 8;
const NO_DEADLINE = 2 ** 31; // A request that gave none would get the server's.

const byId = (id) => document.getElementById(id);
const form = byId("ask");
const response = byId("response");
const deadline = form.max_critical_tokens;
const settings = [...form.elements].filter((field) => field.name && field !== form.n);
const defaults = {}; // The server's own value for each setting, as a field would hold it.
let running = null; // The controller of the response that is being written.

function labelOf(name) {
  return form[name].labels[0].firstChild.textContent.trim();
}

// The server names a setting by its key, and the reader knows it by its label. Some keys are also ordinary words.
function withLabels(message) {
  const keys = /\w+_\w+|\w+(?= =|:)|(?<=lower )\w+/g;
  return message.replace(keys, (key) => (settings.some(({ name }) => name === key) ? labelOf(key) : key));
}

function showError(message) {
  Object.assign(byId("error"), { textContent: visible(withLabels(message)), hidden: !message });
}

function showAdvice(sentences) {
  byId("advice").replaceChildren(...sentences.filter(Boolean).map((text) => element("p", "", withLabels(text))));
}

function showFacts(facts) {
  byId("facts").replaceChildren(...facts.filter(Boolean).map((fact) => element("span", "", fact)));
}

async function call(path, options = {}) {
  const key = byId("key").value.trim();
  if (byId("key").validity.patternMismatch) throw new Error("An API key has only ASCII characters, and no spaces.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const answer = await fetch(path, { ...options, headers });
  byId("unlock").hidden = answer.status !== 401;
  if (answer.status === 401) {
    byId("key").focus();
    throw new Error(key ? "That API key is wrong." : "");
  }
  if (!answer.ok) {
    const body = await answer.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${answer.status}.`);
  }
  return answer;
}

function explain(error) {
  showError(error instanceof TypeError ? "The server cannot be reached." : error.message);
}

// An empty field stands for the server's value, except that an empty deadline is none.
function isChosen(field) {
  return !field.disabled && field.value !== (defaults[field.name] ?? "") && (field.value !== "" || field === deadline);
}

function showExamples(examples) {
  const list = byId("examples");
  const shown = [...list.querySelectorAll("button")].map((button) => button.value);
  if (JSON.stringify(shown) === JSON.stringify(examples)) return; // A button keeps its focus.
  const buttons = examples.map((text) => Object.assign(element("button", "", text), { type: "button", value: text, title: text }));
  list.replaceChildren(element("span", "", "Try"), ...buttons);
  list.hidden = !examples.length;
}

// Shows the model, and the server's defaults in the fields that the reader has not set.
async function connect(signal) {
  const [model] = (await (await call("v1/models", { signal })).json()).data;
  byId("model").textContent = model.id;
  for (const field of settings) {
    const own = String(model.sampling[field.name] ?? "");
    if (!isChosen(field)) field.value = own;
    defaults[field.name] = own;
    field.disabled = !model.has_tags && ["fork", "paths"].includes(field.name);
  }
  byId("width").textContent = model.sampling.plan ? "Most paths" : "Paths";
  showExamples(model.examples);
}

async function* chunksOf(answer) {
  const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const events = (unread + read.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The connection ended before the response did.");
}

function valueOf(field) {
  if (field === deadline && !field.value) return NO_DEADLINE;
  return field.type === "number" ? +field.value : field.value;
}

function requestBody(problem) {
  return {
    ...Object.fromEntries(settings.filter(isChosen).map((field) => [field.name, valueOf(field)])),
    messages: [{ role: "user", content: problem.toWellFormed() }],
    n: form.strategy.value ? +form.n.value || CANDIDATES : 1,
    stream: true,
    stream_paths: true,
    stream_options: { include_usage: true },
  };
}

// Draws the response to a problem. It keeps `facts` up to date, so that they outlast a stop or an error.
async function write(problem, facts, signal) {
  await connect(signal); // The key may be new, and so may the server.
  const started = performance.now();
  const body = requestBody(problem);
  const limits = { maxTokens: valueOf(form.max_tokens), deadline: valueOf(deadline), strategy: body.strategy };
  const answer = await call("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const drawing = new Drawing(response);
  const pieces = [];
  let choice = {};
  for await (const { error, choices, usage, seed, warning, room } of chunksOf(answer)) {
    signal.throwIfAborted();
    if (error) throw new Error(error.message);
    if (warning && !facts.seed) showAdvice([warning]);
    if (seed !== undefined) facts.seed = `seed ${seed}`;
    choice = choices[0] ?? choice;
    for (const piece of choices[0]?.pieces ?? []) {
      drawing.add(piece);
      pieces.push(piece);
    }
    if (!usage) continue;
    const { completion_tokens: total_tokens, critical_tokens } = usage;
    const seconds = (performance.now() - started) / 1000;
    facts.totals = [`${total_tokens} tokens`, `${critical_tokens} on the critical path`, `${seconds.toFixed(2)} s`];
    const responses = choice.candidates ?? [{ ...choice, pieces, total_tokens, critical_tokens }];
    showAdvice([warning, ...adviceOn(responses, { ...limits, room })]);
    if (choice.candidates) {
      response.prepend(tallyCard(choice, body));
      drawCandidates(byId("candidates"), choice);
    }
  }
}

function setRunning(controller) {
  running = controller;
  response.setAttribute("aria-busy", Boolean(running));
  byId("run").textContent = running ? "Stop" : "Run";
}

// A new run takes the page over from one that is still going.
async function run(problem) {
  running?.abort();
  const controller = new AbortController();
  const facts = { totals: [], seed: "" };
  setRunning(controller);
  byId("hint").hidden = true;
  response.replaceChildren();
  byId("candidates").replaceChildren();
  showError("");
  showAdvice([]);
  showFacts([form.strategy.value ? "sampling the candidates…" : "writing…"]);
  try {
    await write(problem, facts, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) facts.totals = ["stopped"];
    else explain(error);
  }
  if (running !== controller) return;
  showFacts([...facts.totals, facts.seed]);
  setRunning(null);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const problem = byId("problem");
  if (problem.value.trim()) return run(problem.value);
  problem.value = "";
  problem.reportValidity();
});
// Enter runs from any field. Left to itself, the browser would press the button, which may read Stop.
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || !event.target.matches("textarea, input")) return;
  if (event.shiftKey && event.target === byId("problem")) return;
  event.preventDefault();
  if (!event.repeat) form.requestSubmit();
});
// The arrows of an empty field would count from 1.
form.addEventListener("focusout", ({ target }) => {
  if (target.name in defaults && target !== deadline && !target.validity.badInput) target.value ||= defaults[target.name];
});
// A hidden field is disabled too, or else an invalid value in it would block the form unseen.
form.strategy.addEventListener("change", () => (byId("samples").hidden = form.n.disabled = !form.strategy.value));
byId("examples").addEventListener("click", ({ target, detail }) => {
  if (!target.matches("button") || detail > 1) return;
  byId("problem").value = target.value;
  form.requestSubmit();
});
byId("run").addEventListener("click", (event) => {
  event.preventDefault();
  if (event.detail > 1) return; // The second click of a double click would undo the first.
  if (running) running.abort();
  else form.requestSubmit();
});
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  showError("");
  connect().then(() => byId("problem").focus(), explain);
});
addEventListener("resize", () => document.querySelectorAll(".block").forEach(arrange));
connect().catch(explain);
