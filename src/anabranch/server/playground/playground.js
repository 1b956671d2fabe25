// Streams a response with `stream_paths` and draws its pieces. A model's text only ever goes into text nodes.

const NARROWEST_PATH = 150;
const CANDIDATES = 8;
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f]/g;

const byId = (id) => document.getElementById(id);
const form = byId("ask");
const response = byId("response");
const settings = [...form.elements].filter((field) => field.name);
const defaults = {}; // The server's own value for each setting, as a field would hold it.
let running = null; // The controller of the response that is being written.

function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function visible(text) {
  return text.replace(CONTROL, (control) => `\\x${control.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

function showError(message) {
  Object.assign(byId("error"), { textContent: visible(message), hidden: !message });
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

function isChosen(field) {
  return !field.disabled && field.value !== "" && field.value !== defaults[field.name];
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

function arrange(block) {
  const paths = block.children.length;
  const rows = Math.ceil(paths / Math.max(1, Math.floor(response.clientWidth / NARROWEST_PATH)));
  block.style.setProperty("--across", Math.ceil(paths / rows));
  block.classList.toggle("framed", rows > 1 || paths === 1);
}

// The parts of one response. A block takes as many paths as arrive for it, and a plan's item heads its path's card.
class Drawing {
  parts = new Map();
  blocks = new Map();

  add(piece) {
    const place = `${piece.block} ${piece.part} ${piece.path}`;
    if (!this.parts.has(place)) {
      if (piece.part === "main" && !piece.text.trim()) return;
      const planned = piece.part === "path" && this.parts.get(`${piece.block} plan ${piece.path}`);
      const card = planned ? planned.node.closest(".card") : this.open(piece);
      this.parts.set(place, { node: card.querySelector(piece.part === "plan" ? ".item" : ":scope > :last-child"), text: "" });
    }
    const part = this.parts.get(place);
    part.text += visible(piece.text);
    part.node.textContent = part.text.trim();
    part.node.classList.toggle("open", !piece.closed);
    if (piece.cut && piece.part === "path") part.node.closest(".card").querySelector("h2").append(element("span", "cut", " · cut"));
  }

  open({ block, part, path }) {
    const card = element("div", `card part ${path ? "path" : part}`);
    if (part !== "main") card.append(element("h2", "", path ? `path ${path}` : part));
    if (part === "plan") {
      card.appendChild(element("div", "plan")).append(element("h3", "", "plan item"), element("div", "text item"));
    }
    card.append(element("div", "text"));
    if (!path) {
      this.blocks.get(block)?.classList.add("joined");
      return response.appendChild(card);
    }
    if (!this.blocks.has(block)) this.blocks.set(block, response.appendChild(element("div", "block")));
    card.style.setProperty("--path", path - 1);
    this.blocks.get(block).append(card);
    arrange(this.blocks.get(block));
    return card;
  }
}

// A strategy's candidates go above the response that won, with a row for each wave.
function drawCandidates({ candidates, winner }) {
  const waves = new Map();
  candidates.forEach(({ wave, text, extracted, stopped }, index) => {
    if (!waves.has(wave)) waves.set(wave, element("div", "block joined"));
    const card = waves.get(wave).appendChild(element("div", "card part candidate"));
    const heading = element("h2", "", `candidate ${index + 1}`);
    if (index === winner) heading.append(element("span", "winner", " · winner"));
    if (stopped) heading.append(element("span", "cut", " · stopped"));
    card.style.setProperty("--path", index);
    card.append(heading, element("div", "text item", visible(extracted ?? "")), element("div", "text", visible(text).trim()));
  });
  response.prepend(...waves.values());
  waves.forEach(arrange);
}

function requestBody(problem) {
  const chosen = settings.filter(isChosen);
  return JSON.stringify({
    ...Object.fromEntries(chosen.map((field) => [field.name, field.type === "number" ? +field.value : field.value])),
    messages: [{ role: "user", content: problem.toWellFormed() }],
    n: form.strategy.value ? +form.n.value || CANDIDATES : 1,
    stream: true,
    stream_paths: true,
    stream_options: { include_usage: true },
  });
}

// Draws the response to a problem. It keeps `facts` up to date, so that they outlast a stop or an error.
async function write(problem, facts, signal) {
  await connect(signal); // The key may be new, and so may the server.
  const started = performance.now();
  const answer = await call("v1/chat/completions", { method: "POST", body: requestBody(problem), signal });
  const drawing = new Drawing();
  let finish = null;
  for await (const { error, choices, usage, seed, warning } of chunksOf(answer)) {
    signal.throwIfAborted();
    if (error) throw new Error(error.message);
    if (warning) facts.warning = warning;
    if (seed !== undefined) facts.seed = `seed ${seed}`;
    choices[0]?.pieces?.forEach((piece) => drawing.add(piece));
    if (choices[0]?.candidates) drawCandidates(choices[0]);
    finish ??= choices[0]?.finish_reason;
    if (usage) {
      facts.totals = [
        `${usage.completion_tokens} tokens`,
        `${usage.critical_tokens} on the critical path`,
        usage.cut_paths && `${usage.cut_paths} ${usage.cut_paths > 1 ? "paths" : "path"} cut for lack of room`,
        finish === "length" && "cut short",
        `${((performance.now() - started) / 1000).toFixed(2)} s`,
      ];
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
  const facts = { totals: [], seed: "", warning: "" };
  setRunning(controller);
  byId("hint").hidden = true;
  response.replaceChildren();
  showError("");
  showFacts(["writing…"]);
  try {
    await write(problem, facts, controller.signal);
  } catch (error) {
    if (controller.signal.aborted) facts.totals = ["stopped"];
    else explain(error);
  }
  if (running !== controller) return;
  showFacts([...facts.totals, facts.seed, facts.warning]);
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
  if (target.name in defaults && !target.validity.badInput) target.value ||= defaults[target.name];
});
form.strategy.addEventListener("change", () => (byId("samples").hidden = !form.strategy.value));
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
addEventListener("resize", () => response.querySelectorAll(".block").forEach(arrange));
connect().catch(explain);
