// Says which limits cut a response short, and what would help. Limits are named by their keys.

import { counted } from "./drawing.js";

const NOUNS = { main: "response", plan: "plan", path: "path", summary: "summary" };

// The parts of a response that ran out of room, each with its limit. A path's piece names that. For another part it is
// the limit with less room left, and only `max_tokens` has to pay for the tokens off the critical path.
function cutParts({ pieces, finish_reason, stopped, total_tokens, critical_tokens }, most, deadline) {
  const ending = finish_reason === "length" && !stopped ? [{ part: "main" }] : [];
  return [...pieces.filter(({ cut }) => cut), ...ending].map(({ part, block, limit }) => {
    const offCriticalPath = part === "plan" && block === 1 ? 0 : total_tokens - critical_tokens;
    return { part, limit: limit ?? (most - offCriticalPath <= deadline ? "max_tokens" : "max_critical_tokens") };
  });
}

// `room` is what the prompt leaves of the model's context, which `max_tokens` cannot pass. The later prompts of
// `aggregate` are longer, so there the page does not know how far it can be raised.
export function adviceOn(responses, { maxTokens, deadline, room, strategy }) {
  const ceiling = strategy === "aggregate" ? "" : `, to at most ${room}`;
  const most = Math.min(maxTokens, room);
  const cuts = responses.flatMap((response) => cutParts(response, most, deadline));
  return [...Map.groupBy(cuts, ({ limit }) => limit)].map(([limit, own]) => {
    const parts = Map.groupBy(own, ({ part }) => part);
    const what = new Intl.ListFormat("en").format([...parts].map(([part, same]) => counted(same.length, NOUNS[part])));
    const orFewer = parts.has("path") ? ", or lower paths" : "";
    if (limit === "max_critical_tokens") return `${limit} = ${deadline} left no room to finish ${what}. Raise it, or clear it.`;
    if (most === room) return `The prompt leaves ${room} tokens, too few to finish ${what}. Shorten it${orFewer}.`;
    return `${limit} = ${most} left no room to finish ${what}. Raise it${ceiling}${orFewer}.`;
  });
}
