// Draws each chart in the page's colours, and again when the system turns light or dark.
(() => {
  function draw(element) {
    const style = getComputedStyle(element);
    const colour = (name) => style.getPropertyValue(`--${name}`).trim();
    const figure = JSON.parse(element.dataset.figure, (key, value) => (key === "color" ? colour(value) : value));
    const axis = { gridcolor: colour("grid"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
    const rule = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: colour("quiet"), width: 1, dash: "dot" } };
    const touch = matchMedia("(pointer: coarse)").matches;
    const layout = {
      xaxis: { ...axis, ...figure.x, title: { ...figure.x.title, standoff: 6, font: { size: 11 } } },
      yaxis: { ...axis, nticks: 6, ...figure.y },
      shapes: figure.rules.map((x) => ({ ...rule, x0: x, x1: x })),
      font: { family: style.fontFamily, size: 11, color: colour("quiet") },
      hoverlabel: { namelength: 40 },
      margin: { l: 8, r: 12, t: 8, b: 8 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      showlegend: false,
      dragmode: touch ? false : "zoom", // A finger on a chart should scroll the page.
    };
    return Plotly.react(element, figure.data, layout, { displayModeBar: false, responsive: true, showTips: false });
  }

  async function drawAll() {
    await Promise.all([...document.querySelectorAll(".plot")].map(draw));
    document.body.classList.add("drawn");
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  drawAll();
})();
