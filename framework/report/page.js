"use strict";

const AXIS = {
  gridcolor: "#eef0f4",
  zeroline: false,
  automargin: true,
  exponentformat: "e",
  minorloglabels: "complete",
  title: { standoff: 6 },
};
const TEMPLATE = {
  layout: {
    margin: { l: 40, r: 10, t: 10, b: 36 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5b6472" },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "white", font: { color: "#1f2937" } },
    xaxis: AXIS,
    yaxis: AXIS,
  },
};
// Naming the buttons leaves out any that would upload the plot.
const CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]] };

const contents = new Map();
const visible = new Set();
const current = new Set();
let chosen = null; // the place of the configuration that is singled out

function emphasised(trace) {
  if (chosen === null || trace.type === "heatmap") return trace;
  if (trace.marker) {
    const opacity = trace.customdata.map((place) => (place === chosen ? 1 : 0.2));
    const line = { color: "#1f2937", width: trace.customdata.map((place) => (place === chosen ? 1.5 : 0)) };
    return { ...trace, marker: { ...trace.marker, opacity, line } };
  }
  if (trace.legendgroup !== chosen) return { ...trace, opacity: 0.2 };
  return { ...trace, line: { color: trace.line.width < 1 ? "#1f2937" : trace.line.color, width: 2.2 } };
}

// Over one or two decades plotly labels every digit, and the labels collide. "D2" keeps 1, 2 and 5.
function verticalAxis(data, logarithmic) {
  if (!logarithmic) return { type: "linear" };
  const logs = data.flatMap((trace) => trace.y).filter((y) => y > 0).map(Math.log10).sort((a, b) => a - b);
  const decades = logs.at(-1) - logs[0];
  return decades > 0.7 && decades < 3 ? { type: "log", dtick: "D2" } : { type: "log" };
}

function load(figure) {
  const content = JSON.parse(figure.querySelector("script").textContent);
  const axis = content.layout.yaxis;
  content.layout.template = TEMPLATE;
  contents.set(figure, content);
  if (axis.type === "category") return content;
  const label = figure.querySelector("figcaption").appendChild(document.createElement("label"));
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: axis.type === "log" });
  label.append(box, "log");
  content.layout.yaxis = verticalAxis(content.data, box.checked);
  box.onchange = () => {
    content.layout.yaxis = verticalAxis(content.data, box.checked);
    draw(figure);
  };
  return content;
}

function draw(figure) {
  const { data, layout } = contents.get(figure) ?? load(figure);
  const chosenLast = (a, b) => (a.legendgroup === chosen) - (b.legendgroup === chosen);
  Plotly.react(figure.querySelector("div"), data.map(emphasised).sort(chosenLast), { ...layout }, CONFIG);
  current.add(figure);
}

// A plot is drawn only when it comes into view, so that a page with many opens at once.
const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    visible[isIntersecting ? "add" : "delete"](target);
    if (isIntersecting && !current.has(target)) setTimeout(draw, 0, target);
  }
}, { rootMargin: "200px" });
for (const figure of document.querySelectorAll("figure")) {
  // The observer's first call comes after the page has loaded, which is too late for a screenshot tool.
  if (!figure.closest("details") && figure.getBoundingClientRect().top < innerHeight) draw(figure);
  observer.observe(figure);
}

addEventListener("beforeprint", () => document.querySelectorAll("figure").forEach(draw));

addEventListener("click", (event) => {
  const place = event.target.closest("[data-place]")?.dataset.place;
  if (place === undefined) return;
  chosen = place === chosen ? null : place;
  for (const each of document.querySelectorAll("[data-place]")) {
    each.classList.toggle("chosen", each.dataset.place === chosen);
  }
  current.clear();
  visible.forEach((figure) => setTimeout(draw, 0, figure));
});
