// Draws each chart in the page's colours, and again when the system turns light or dark.
(() => {
  function draw(element) {
    const style = getComputedStyle(element);
    const colour = (name) => style.getPropertyValue(`--${name}`).trim();
    const themed = (key, value) => (key === "color" ? colour(value.slice("var(--".length, -1)) : value);
    const figure = JSON.parse(element.dataset.figure, themed);
    const lines = { gridcolor: colour("grid"), linecolor: colour("quiet"), zerolinecolor: colour("quiet") };
    const axis = { ...lines, zeroline: false, automargin: true, ticklabelstandoff: 4, title: { standoff: 6, font: { size: 11 } } };
    // Stages may have narrow panels, into which plotly would crowd more ticks than fit.
    const [left, right] = figure.layout.xaxis.domain;
    const nticks = Math.max(3, Math.min(Math.floor((element.clientWidth * (right - left)) / 40), 8));
    const bars = { thickness: 1.5, width: 3 };
    const template = {
      layout: { xaxis: { ...axis, nticks }, yaxis: { ...axis, nticks: 6 } },
      data: { scatter: [{ cliponaxis: false, error_x: bars, error_y: bars }] },
    };
    const touch = matchMedia("(pointer: coarse)").matches;
    const layout = {
      ...figure.layout,
      template,
      font: { family: style.fontFamily, size: 11, color: colour("quiet") },
      hoverlabel: { bgcolor: colour("card"), bordercolor: colour("quiet"), font: { color: colour("ink") } },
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
