// Puts the parts together. Every change goes through `change`, and `render` then shows the view.
const KINDS = ["whole", "batch", "gauge"];
const MOST_IN_LEGEND = 12;
const drawable = data.metrics.filter(({ name }) => runs.some((run) => run.curves.has(name)));
const curveCharts = drawable.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind)).map((it) => new CurveChart(it));
const effectCharts = data.settings.map((_, setting) => new EffectChart(setting));
const charts = [...curveCharts, ...effectCharts];
let [shown, lit, legend, drawnView] = [[], [], [], ""];

// Only the charts in view are drawn, so that a page with many stays quick.
const inView = new Set();
const current = new Set();
function drawCharts(some = inView) {
  for (const chart of some) {
    if (current.has(chart) || !chart.node.clientWidth) continue;
    current.add(chart);
    chart.draw(shown);
    chart.light(lit);
  }
}
const chartOf = (node) => charts.find((chart) => chart.node === node);
const viewport = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) inView[isIntersecting ? "add" : "delete"](chartOf(target));
  drawCharts();
}, { rootMargin: "100px" });
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) current.delete(chartOf(target));
  drawCharts();
});

// Shows these runs in the table, the legend and every chart. With none, it is the pinned run's turn.
function highlight(some, isNew = false) {
  if (!some.length) byId("tip").hidden = true;
  some = some.length ? some : shown.filter((run) => run.name === view.pinned);
  if (!isNew && some.length === lit.length && some.every((run, at) => run === lit[at])) return;
  lit = some;
  for (const run of runs) run.row.classList.toggle("lit", lit.includes(run));
  for (const { button, members } of legend) button.classList.toggle("lit", members.some((run) => lit.includes(run)));
  for (const chart of current) chart.light(lit);
}
const pin = (run) => change({ pinned: view.pinned === run.name ? "" : run.name });

function choose(setting, choice) {
  change({ only: [...view.only.filter((it) => !it.startsWith(choiceOf(setting, ""))), ...(choice ? [choice] : [])] });
}

function renderLegend() {
  const setting = data.settings.indexOf(view.colour);
  let entries = shown.filter((run) => run.colour !== GREY).map((run) => (
    { text: run.name, members: [run], isOn: run.name === view.pinned, click: () => pin(run) }
  ));
  let rest = shown.length > entries.length && [swatch(GREY), `${shown.length - entries.length} others`];
  if (setting >= 0) {
    const all = valuesOf(setting).map((value) => {
      const [choice, members] = [choiceOf(setting, value), shown.filter((run) => run.settings[setting] === value)];
      const isOn = view.only.includes(choice);
      return { text: asText(value) || "none", members, isOn, click: () => choose(setting, isOn ? "" : choice) };
    }).filter(({ members }) => members.length);
    entries = all.filter((_, at) => at % Math.ceil(all.length / MOST_IN_LEGEND) === 0);
    rest = all.length > entries.length && "and the values between";
  }
  const focused = legend.find(({ button }) => button === document.activeElement)?.text;
  legend = entries.map(({ text, members, isOn, click }) => {
    const [on, off] = [() => highlight(members), () => highlight([])];
    const events = { click, mouseenter: on, focus: on, mouseleave: off, blur: off };
    return { text, members, button: html("button", { ...events, title: text, "aria-pressed": isOn }, swatch(members[0].colour), text) };
  });
  const title = setting >= 0 && html("b", {}, view.colour);
  byId("legend").replaceChildren(...[title, ...legend.map(({ button }) => button), rest && html("span", {}, rest)].filter(Boolean));
  legend.find(({ text }) => text === focused)?.button.focus();
}

function renderBest(listed) {
  const [best] = listed;
  const isKnown = best !== undefined && scoreOf(best) !== null && !savedAfterDiverging(best);
  const parts = !isKnown ? [view.score ? `No sound run has a value of ${view.score}.` : "No run has a score to rank by."] : [
    `Best by ${view.score}: `, html("b", {}, best.name), ", with ", html("b", {}, asText(scoreOf(best))),
    settingsText(best) && ` (${settingsText(best)})`, html("code", {}, best.checkpoint ?? ""),
  ];
  byId("best").replaceChildren(...parts);
  const hidden = runs.length - listed.length;
  byId("count").textContent = `${hidden ? `${listed.length} of ${runs.length} runs. ` : ""}Values are those of each run's checkpoint, or else its last.`;
}

// Moving a node takes the focus from it, so a parent's children are replaced only if they differ.
function place(parent, some) {
  const nodes = some.map((chart) => chart.section);
  if (nodes.length !== parent.children.length || nodes.some((node, at) => node !== parent.children[at])) parent.replaceChildren(...nodes);
}

function placeCharts() {
  const lead = curveCharts.find(({ metric }) => metric.name === view.score) ?? curveCharts[0];
  place(byId("lead"), lead ? [lead] : []);
  place(byId("charts"), curveCharts.filter((chart) => chart !== lead));
  const ranked = shown.filter((run) => scoreOf(run) !== null || run.stepOf("diverged") !== undefined);
  const varied = effectCharts.filter(({ setting }) => new Set(ranked.map((run) => run.settings[setting])).size > 1);
  const effects = effectsOf(varied.map(({ setting }) => setting), ranked);
  for (const chart of varied) {
    chart.effect = effects.get(chart.setting) ?? null;
    chart.note.textContent = chart.effect === null ? "" : `explains ${Math.round(100 * chart.effect)}%`;
  }
  byId("effects").hidden = !varied.length || !view.score;
  byId("effects-title").replaceChildren(`${view.score} by setting`, html("small", {}, "and how much of the ranking each explains"));
  place(byId("effects").lastElementChild, varied.sort((a, b) => b.effect - a.effect));
}

function render() {
  const listed = bestFirst(runs.filter(passesFilters));
  shown = listed.filter((run) => !view.off.includes(run.name));
  paint(listed);
  for (const id of ["score", "colour", "smooth", "where"]) if (byId(id).value !== String(view[id])) byId(id).value = view[id];
  for (const id of ["log", "outliers"]) byId(id).checked = view[id];
  for (const select of byId("filters").querySelectorAll("select")) {
    select.value = view.only.find((choice) => choice.startsWith(choiceOf(select.dataset.setting, ""))) ?? "";
  }
  byId("unzoom").hidden = !view.zoom.length;
  byId("unzoom").textContent = `Steps ${view.zoom.join(" to ")} \u2715`;
  renderBest(listed);
  renderLegend();
  renderTable(listed);
  placeCharts();
  const toDraw = JSON.stringify({ ...view, sort: "", descending: false, pinned: "" }); // these three change no line
  if (toDraw !== drawnView) current.clear();
  drawnView = toDraw;
  highlight([], true);
  drawCharts();
}

function start() {
  const option = (value, text = value) => html("option", { value }, text);
  const scores = data.metrics.filter(({ kind }) => kind !== "gauge");
  byId("score").append(...(data.score ? [] : [option("", "none")]), ...scores.map(({ name }) => option(name)));
  byId("colour").append(option("", "by run"), ...data.settings.map((name) => option(name, `by ${name}`)));
  data.settings.forEach((name, setting) => {
    const options = valuesOf(setting).map((value) => option(choiceOf(setting, value), asText(value) || "none"));
    const events = { change: (event) => choose(setting, event.target.value) };
    const select = html("select", { ...events, "data-setting": setting }, option("", "any"), options);
    if (options.length <= 2 * MOST_IN_LEGEND) byId("filters").append(html("label", {}, name, select));
  });
  byId("shared").hidden = !data.shared.length;
  byId("shared").lastElementChild.textContent = data.shared.map((pair) => pair.join(" = ")).join(", ");

  let lastChanged = null;
  byId("controls").addEventListener("input", ({ target }) => {
    const value = target.type === "checkbox" ? target.checked : target.type === "range" ? Number(target.value) : target.value;
    change({ [target.id]: value }, target === lastChanged && (target.id === "where" || target.id === "smooth"));
    lastChanged = target;
  });
  byId("controls").addEventListener("focusout", () => (lastChanged = null));
  byId("controls").addEventListener("submit", (event) => event.preventDefault());
  byId("unzoom").addEventListener("click", () => change({ zoom: [] }));
  addEventListener("scroll", () => document.activeElement.matches(".chart:focus-visible") || (byId("tip").hidden = true));
  addEventListener("beforeprint", () => drawCharts(charts));
  addEventListener("popstate", () => (readAddress(), render()));

  readAddress();
  render();
  for (const { node } of charts) [viewport, sizes].forEach((observer) => observer.observe(node));
}
start();
