// Draws responses from their pieces, and a strategy's decision. A model's text only ever goes into text nodes.

const NARROWEST_PATH = 150;
const CALL = /<Call>(.*?)(?:<\/Call>|$)/s;
const CONTROL = /[\x00-\x08\x0b-\x1f\x7f-\x9f]/g;

export function visible(text) {
  return text.replace(CONTROL, (control) => `\\x${control.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

export function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: visible(text) });
}

export function counted(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count} ${noun.replace(/y$/, "ie")}s`;
}

export function arrange(block) {
  const paths = block.children.length;
  const rows = Math.ceil(paths / Math.max(1, Math.floor(block.parentElement.clientWidth / NARROWEST_PATH)));
  block.style.setProperty("--across", Math.ceil(paths / rows));
  block.classList.toggle("framed", rows > 1 || paths === 1);
}

// The parts of one response. A block takes as many paths as arrive for it, and a plan's item heads its path's card.
export class Drawing {
  parts = new Map();
  blocks = new Map();
  latest = new Map(); // The part that each branch wrote last, which is where a result goes.

  constructor(river) {
    this.river = river;
  }

  add(piece) {
    const branch = `${piece.block} ${piece.path}`;
    if (piece.part === "result") return this.addResult(this.latest.get(branch), piece.text);
    const place = `${piece.block} ${piece.part} ${piece.path}`;
    if (!this.parts.has(place)) {
      if (["main", "thinking"].includes(piece.part) && !piece.text.trim()) return;
      const planned = piece.part === "path" && this.parts.get(`${piece.block} plan ${piece.path}`);
      const card = planned ? planned.node.closest(".card") : this.open(piece);
      this.parts.set(place, { node: card.querySelector(piece.part === "plan" ? ".item" : ":scope > :last-child"), text: "" });
    }
    const part = this.parts.get(place);
    this.latest.set(branch, part);
    part.text += visible(piece.text);
    const spans = part.text.trim().split(CALL).map((text, index) => (index % 2 ? element("code", "call", text) : text));
    part.node.replaceChildren(...spans);
    part.node.classList.toggle("open", !piece.closed);
    if (piece.cut) part.node.parentElement.querySelector("h2, h3").append(element("span", "cut", " · cut"));
  }

  // What the part goes on to write stands below the result.
  addResult(part, text) {
    const following = element("div", "text open");
    part.node.classList.remove("open");
    part.node.after(element("div", "text result", text), following);
    Object.assign(part, { node: following, text: "" });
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
      return this.river.appendChild(card);
    }
    if (!this.blocks.has(block)) this.blocks.set(block, this.river.appendChild(element("div", "block")));
    card.style.setProperty("--path", path - 1);
    this.blocks.get(block).append(card);
    arrange(this.blocks.get(block));
    return card;
  }
}

// The card that stands above a strategy's winner: the votes for each answer, and why some candidates have none.
export function tallyCard({ candidates, winner, tally }, { strategy, n }) {
  const card = element("div", "card part tally");
  const table = element("table");
  for (const { answer, votes, weight } of tally) {
    const share = element("div", "share");
    share.style.width = `${(100 * weight) / tally[0].weight}%`;
    const words = counted(votes, "vote") + (strategy === "confidence" ? `, weight ${weight.toFixed(2)}` : "");
    const row = table.insertRow();
    for (const cell of [element("div", "text", answer), share, words]) row.insertCell().append(cell);
  }
  const voters = strategy === "aggregate" ? candidates.slice(-n) : candidates;
  const stopped = voters.filter((each) => each.stopped).length;
  const silent = voters.length - stopped - tally.reduce((sum, { votes }) => sum + votes, 0);
  const notes = [
    candidates.length < n && `The vote stopped early, after ${candidates.length} of ${n} samples, since more would hardly change it.`,
    strategy === "aggregate" && "Only the last wave votes.",
    stopped && `Low confidence stopped ${counted(stopped, "candidate")}.`,
    silent && `${counted(silent, "candidate")} marked no answer.`,
    `The response below is candidate ${winner + 1}.`,
  ];
  card.append(element("h2", "", "tally"), table, element("p", "", notes.filter(Boolean).join(" ")));
  return card;
}

// Draws every candidate as a response of its own, under the heading of its wave.
export function drawCandidates(section, { candidates, winner }) {
  candidates.forEach(({ wave, pieces, extracted, confidence, stopped }, index) => {
    if (wave !== candidates[index - 1]?.wave) section.append(element("h2", "wave", `wave ${wave}`));
    const heading = element("h2", "", `candidate ${index + 1}`);
    if (index === winner) heading.append(element("span", "winner", " · winner"));
    if (stopped) heading.append(element("span", "cut", " · stopped"));
    const facts = [
      !stopped && (extracted === null ? "no answer" : `answer ${extracted}`),
      confidence !== null && `confidence ${confidence.toFixed(2)}`,
    ];
    const river = element("div", "river");
    section.appendChild(element("article", "candidate")).append(heading, element("p", "", facts.filter(Boolean).join(" · ")), river);
    const drawing = new Drawing(river);
    pieces.forEach((piece) => drawing.add(piece));
  });
}
