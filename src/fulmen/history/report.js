// Draws the page that `fulmen report` writes: a chart for each metric, of the runs that the table has ticked.
"use strict";
const runs = JSON.parse(document.getElementById("data").textContent);
const boxes = [...document.querySelectorAll("tbody input")];
const [all, smoothing, logScale] = ["all", "smoothing", "log"].map((id) => document.getElementById(id));
const colour = (index) => `hsl(${Math.round((215 + index * 137.5) % 360)}, 65%, 42%)`;
// Plotly reads some tags and entities in labels, so the user's text is escaped for it.
const asText = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

runs.forEach((run, index) => {
  run.curves = new Map(run.curves);
  boxes[index].style.accentColor = colour(index);
});

// A moving average, corrected for its start at zero.
function smoothed(values, weight) {
  let sum = 0;
  let count = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    count = weight * count + 1;
    return sum / count;
  });
}

function tracesOf(run, index, metric) {
  const curve = run.curves.get(metric);
  if (!curve || !boxes[index].checked) return [];
  const weight = Number(smoothing.value);
  const x = weight ? curve.meanX ?? curve.x : curve.x;
  const y = weight ? smoothed(curve.meanY ?? curve.y, weight) : curve.y;
  const look = { name: asText(run.name), line: { color: colour(index), width: 1.5 }, hoverlabel: { namelength: -1 } };
  const traces = [{ ...look, x, y, mode: x.length < 30 ? "lines+markers" : "lines" }];
  for (const [what, step] of run.marks) {
    const before = y.findLast((value, at) => value !== null && x[at] <= step) ?? y.find((value) => value !== null);
    const marker = { symbol: what === "resumed" ? "diamond" : "x", size: 11, color: colour(index) };
    traces.push({ ...look, x: [step], y: [before], mode: "markers", marker, hovertext: what });
  }
  return traces;
}

// Only charts in view are drawn, so that a page with many stays quick.
const inView = new Set();
const current = new Set();
function draw() {
  for (const chart of inView) {
    if (current.has(chart)) continue;
    current.add(chart);
    const layout = {
      margin: { l: 52, r: 12, t: 8, b: 40 },
      showlegend: false,
      hovermode: "closest",
      xaxis: { title: { text: "step", standoff: 6 }, uirevision: "kept" },
      yaxis: { type: logScale.checked ? "log" : "linear", uirevision: String(logScale.checked) },
    };
    const traces = runs.flatMap((run, index) => tracesOf(run, index, chart.dataset.metric));
    Plotly.react(chart, traces, layout, { responsive: true, displayModeBar: false });
  }
}
const watcher = new IntersectionObserver((entries) => {
  for (const entry of entries) entry.isIntersecting ? inView.add(entry.target) : inView.delete(entry.target);
  draw();
}, { rootMargin: "300px" });

for (const metric of new Set(runs.flatMap((run) => [...run.curves.keys()]))) {
  const [section, title, chart] = ["section", "h2", "div"].map((tag) => document.createElement(tag));
  title.textContent = chart.dataset.metric = metric;
  chart.className = "chart";
  section.append(title, chart);
  document.getElementById("charts").append(section);
  watcher.observe(chart);
}

document.addEventListener("change", ({ target }) => {
  if (target === all) boxes.forEach((box) => { box.checked = all.checked; });
  all.checked = boxes.every((box) => box.checked);
  current.clear();
  draw();
});

document.querySelectorAll("th").forEach((header, column, headers) => {
  header.addEventListener("click", () => {
    const sign = header.ariaSort === "ascending" ? -1 : 1;
    headers.forEach((other) => { other.ariaSort = null; });
    header.ariaSort = sign > 0 ? "ascending" : "descending";
    const body = document.querySelector("tbody");
    const text = (row) => row.cells[column].textContent;
    body.append(...[...body.rows].sort((first, second) => {
      const [a, b] = [text(first), text(second)];
      if (!a || !b) return !a - !b; // empty cells go last either way
      return sign * (isNaN(a - b) ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
    }));
  });
});
