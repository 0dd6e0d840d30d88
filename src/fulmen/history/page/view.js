// The data, and the view of it that the address holds. Users' text only ever enters the page as a text node.
const data = JSON.parse(document.getElementById("data").textContent);
const runs = data.runs;
const byId = (id) => document.getElementById(id);
const metricNamed = (name) => data.metrics.find((metric) => metric.name === name);

for (const run of runs) {
  run.curves = new Map(run.curves);
  run.values = new Map(run.values.map(([name, value, step]) => [name, { value, step }]));
  run.stepOf = (what) => run.marks.find((mark) => mark[0] === what)?.[1];
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child !== undefined && child !== false));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (colour) => html("span", { class: "swatch", style: `background: ${colour}` });

function asText(value, digits = 5) {
  if (typeof value !== "number") return value ?? "";
  if (Number.isInteger(value) && Math.abs(value) < 1e9) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(value) >= 1e6 || Math.abs(value) < 1e-4 ? rounded.toExponential().replace("e+", "e") : String(rounded);
}

function compare(a, b) {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return String(a).localeCompare(String(b), undefined, { numeric: true });
}
const valuesOf = (setting) => [...new Set(runs.map((run) => run.settings[setting]))].sort(compare);
const settingsText = (run) =>
  data.settings.flatMap((name, at) => (run.settings[at] === null ? [] : `${name} = ${asText(run.settings[at])}`)).join(", ");

// `off` has the names of the runs that are not ticked, and `only` a setting's name and value for each chosen value.
const defaults = {
  score: data.score ?? "", colour: "", smooth: 0, log: false, outliers: false,
  where: "", sort: "", descending: false, pinned: "", off: [], only: [], zoom: [],
};
const view = {};

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [key, usual] of Object.entries(defaults)) {
    if (Array.isArray(usual)) view[key] = given.getAll(key);
    else view[key] = given.has(key) ? usual.constructor(given.get(key)) : usual;
  }
  if (!metricNamed(view.score)) view.score = defaults.score;
  view.smooth = Math.min(Math.max(view.smooth || 0, 0), 0.99);
  view.zoom = view.zoom.map(Number);
  if (!(view.zoom[0] < view.zoom[1])) view.zoom = [];
}

// A change that only goes on with the one before, as typing does, adds no entry to the history.
function change(parts, goesOn = false) {
  Object.assign(view, parts);
  const address = new URLSearchParams();
  for (const [key, usual] of Object.entries(defaults)) {
    if (view[key] !== usual) [view[key]].flat().forEach((value) => address.append(key, value));
  }
  if (String(address) !== location.hash.slice(1)) history[goesOn ? "replaceState" : "pushState"](null, "", `#${address}`);
  render();
}

function meets(run, word) {
  const [, name, sign, wanted] = word.match(/^(.+?)(!=|<=|>=|=|<|>)(.*)$/) ?? [];
  const setting = data.settings.indexOf(name);
  if (setting < 0 && !metricNamed(name) && name !== "status" && name !== "step") {
    return `${run.name} ${run.path} ${run.state} ${settingsText(run)}`.toLowerCase().includes(word.toLowerCase());
  }
  const value = setting >= 0 ? run.settings[setting] : metricNamed(name) ? run.values.get(name)?.value : run[name];
  if (wanted === "") return true; // still being typed
  if (value === null || value === undefined) return sign === "!=";
  const order = typeof value === "number" ? value - Number(wanted) : compare(value.toLowerCase(), wanted.toLowerCase());
  const isEqual = order === 0 || Number(asText(value)) === Number(wanted);
  if (sign === "!=") return !isEqual;
  return isEqual ? sign.includes("=") : sign.includes(order < 0 ? "<" : ">") && !Number.isNaN(order);
}

const choiceOf = (setting, value) => `${data.settings[setting]}=${value}`;
function passesFilters(run) {
  const words = view.where.replace(/\s*(!=|<=|>=|=|<|>)\s*/g, "$1").split(/\s+/).filter(Boolean);
  const choices = run.settings.map((value, setting) => choiceOf(setting, value));
  return view.only.every((choice) => choices.includes(choice)) && words.every((word) => meets(run, word));
}

const scoreOf = (run) => run.values.get(view.score)?.value ?? null;
const savedAfterDiverging = (run) => run.stepOf("diverged") < (run.stepOf("checkpoint") ?? Infinity);
function bestFirst(some) {
  const sign = metricNamed(view.score)?.mode === "max" ? -1 : 1;
  const rank = (run) => (scoreOf(run) === null ? 2 : Number(savedAfterDiverging(run)));
  return [...some].sort((a, b) => rank(a) - rank(b) || sign * (scoreOf(a) - scoreOf(b)));
}

const PALETTE = ["#0b62d6", "#e8710a", "#1e8e3e", "#c2185b", "#7b3fc4", "#00939c", "#8d5b3a", "#a89200", "#e573b5", "#35495e"];
const GREY = "#aab2bb";
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 190, 98], [222, 176, 20]];
function onRamp(share) {
  const place = share * (RAMP.length - 1);
  const [low, high] = [RAMP[Math.floor(place)], RAMP[Math.ceil(place)]];
  return `rgb(${low.map((part, at) => Math.round(part + (high[at] - part) * (place % 1)))})`;
}

// By run, the best that pass the filters get the colours that can be told apart. Ticking changes no colour.
function paint(listed) {
  const setting = data.settings.indexOf(view.colour);
  const values = setting < 0 ? [] : valuesOf(setting).filter((value) => value !== null);
  const isOrdered = values.length > PALETTE.length || (values.length > 2 && values.every((it) => typeof it === "number"));
  listed.forEach((run, rank) => {
    const place = setting < 0 ? rank : values.indexOf(run.settings[setting]);
    run.colour = isOrdered && place >= 0 ? onRamp(place / (values.length - 1)) : PALETTE[place] ?? GREY;
  });
}
