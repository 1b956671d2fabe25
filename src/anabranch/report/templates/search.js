// Finds words in the text that a model or a data set wrote, and marks them. The page's own labels are never searched.
const search = (() => {
  const LEFT_OUT = /\[… [\d,]+ characters left out …\]/g;

  // The pieces of an element's source text, in order. A formula keeps its LaTeX in `alttext`.
  function pieces(element) {
    const nodes = [...element.querySelectorAll(".text, .tag")].flatMap((each) => [...each.childNodes]);
    return nodes.map((node) => ({ node, text: node.data ?? node.getAttribute("alttext") }));
  }

  function sourceOf(element) {
    const text = pieces(element).map((piece) => piece.text).join("");
    return text.replace(LEFT_OUT, (notice) => "\0".repeat(notice.length));
  }

  // Case does not matter, and a space stands for any white space, since a search field cannot hold a line break.
  function pattern(words) {
    const literal = words.trim().replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    return literal ? new RegExp(literal.replace(/\s+/g, "\\s+"), "gi") : null;
  }

  // A formula is marked whole. Working from the end leaves the earlier offsets of a text node as they were.
  function mark(element, wanted) {
    const matches = [...sourceOf(element).matchAll(wanted)].reverse();
    let start = 0;
    for (const { node, text } of pieces(element)) {
      for (const match of matches) {
        const from = Math.max(match.index - start, 0);
        const to = Math.min(match.index + match[0].length - start, text.length);
        if (from >= to || node.parentNode.localName === "mark") continue;
        const range = new Range();
        range.selectNode(node);
        if (node.nodeType === Node.TEXT_NODE) {
          range.setStart(node, from);
          range.setEnd(node, to);
        }
        range.surroundContents(document.createElement("mark"));
      }
      start += text.length;
    }
  }

  return { sourceOf, pattern, mark };
})();
