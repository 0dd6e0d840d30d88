// Scales, ticks and the frame that both kinds of chart share.
const MARGIN = { left: 48, right: 12, top: 10, bottom: 22 };
const quantile = (sorted, share) => sorted[Math.round(share * (sorted.length - 1))];
const ascending = (numbers) => Float64Array.from(numbers).sort();

// The range of some series without their outliers: values that lie far outside what the typical series covers.
// The values in `kept` stay inside it.
function usualRange(series, kept) {
  const sorted = series.filter((values) => values.length).map(ascending);
  if (!sorted.length) return kept.length ? [Math.min(...kept), Math.max(...kept)] : [0, 1];
  const lows = ascending(sorted.map((values) => quantile(values, 0.02)));
  const highs = ascending(sorted.map((values) => quantile(values, 0.98)));
  const [low, high] = [lows[Math.floor(lows.length / 2)], highs[Math.floor((highs.length - 1) / 2)]];
  const reach = view.outliers ? Infinity : 2 * Math.max(high - low, view.log ? 0.5 : Math.abs(high) / 2) || Infinity;
  const inside = [...kept];
  for (const values of sorted) {
    const ends = [values.find((it) => it >= low - reach), values.findLast((it) => it <= high + reach)];
    if (ends[0] <= ends[1]) inside.push(...ends);
  }
  return [Math.min(...inside), Math.max(...inside)];
}

// `low` and `high` are logarithms if `isLog`.
function scale([low, high], from, to, { isLog = false, padding = 0.05 } = {}) {
  const isFlat = high - low <= 1e-7 * Math.abs(high);
  const room = isFlat ? Math.abs(high) * 0.1 || 1 : (high - low) * padding;
  [low, high] = [low - room, high + room];
  const pixel = (value) => from + (((isLog ? Math.log10(value) : value) - low) / (high - low)) * (to - from);
  pixel.invert = (at) => low + ((at - from) / (to - from)) * (high - low);
  pixel.holds = (value) => Math.abs(pixel(value) - (from + to) / 2) <= Math.abs(to - from) / 2 + 0.5;
  pixel.ticks = (spacing) => ticks(low, high, Math.max(2, Math.abs(to - from) / spacing), isLog).filter(pixel.holds);
  return pixel;
}

function ticks(low, high, count, isLog) {
  if (isLog && high - low > 0.7) {
    const factors = (high - low) * 3 <= count + 1 ? [1, 2, 5] : (high - low) * 2 <= count + 1 ? [1, 3] : [1];
    const stride = Math.ceil((high - low) / (count + 1));
    const powers = Array.from({ length: (high - low) / stride + 3 }, (_, at) => Math.floor(low) + at * stride);
    return powers.flatMap((power) => factors.map((factor) => Number(`${factor}e${power}`)));
  }
  if (isLog) [low, high] = [10 ** low, 10 ** high];
  const unit = 10 ** Math.floor(Math.log10((high - low) / count));
  const stride = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= count + 1);
  return Array.from({ length: count + 3 }, (_, at) => Number(((Math.ceil(low / stride) + at) * stride).toPrecision(12)));
}

const stepText = (step) => (step >= 1e4 && step % 500 === 0 ? (step >= 1e6 ? `${step / 1e6}M` : `${step / 1e3}k`) : String(step));

// The grid and the labels. `below` has a pixel and a text for each label of the horizontal axis.
function frame(width, height, y, below) {
  const right = width - MARGIN.right;
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true },
    y.ticks(42).flatMap((tick) => [
      svg("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { class: "y", x: MARGIN.left - 6, y: y(tick) + 4, "text-anchor": "end" }, asText(tick, 6)),
    ]),
    below.map(([at, label]) => svg("text", { class: "x", x: at, y: height - 6, "text-anchor": "middle" }, label)));
}

// A layer over the frame, which cuts off what leaves the plot. It has the frame's coordinates.
function layer(kind, width, height) {
  const box = { x: MARGIN.left - 6, y: MARGIN.top - 6, width: width - MARGIN.left - MARGIN.right + 12, height: height - MARGIN.top - MARGIN.bottom + 12 };
  const plot = svg("svg", { ...box, viewBox: Object.values(box).join(" ") });
  return [svg("svg", { class: kind, viewBox: `0 0 ${width} ${height}`, "aria-hidden": true }, plot), plot];
}

const SYMBOLS = {
  checkpoint: "m-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0",
  resumed: "m0-5 5 5-5 5-5-5z",
  diverged: "m-4.5-4.5 9 9m0-9-9 9",
  stopped: "m-3.5-3.5h7v7h-7z",
  dot: "m-3.5 0a3.5 3.5 0 1 0 7 0a3.5 3.5 0 1 0-7 0",
  above: "m0-4 4.5 7h-9z",
  below: "m0 4 4.5-7h-9z",
};
function symbol(what, x, y, colour) {
  const paint = { fill: what === "checkpoint" ? "#fff" : colour, stroke: what === "diverged" ? "#c62828" : colour, "stroke-width": what === "diverged" ? 2.5 : 1.5 };
  return svg("path", { class: what, d: `M${x.toFixed(1)} ${y.toFixed(1)}${SYMBOLS[what] ?? SYMBOLS.stopped}`, ...paint });
}

function showTip(chart, x, y, run, lines) {
  const tip = byId("tip");
  const rows = [...lines, settingsText(run), run.status === "finished" || run.status === "unknown" ? "" : run.state];
  tip.replaceChildren(html("div", {}, swatch(run.colour), run.name), ...rows.filter(Boolean).map((row) => html("div", {}, row)));
  tip.hidden = false;
  tip.style.left = "0";
  const box = chart.getBoundingClientRect();
  const [left, top] = [box.left + x, box.top + y];
  const fitsRight = left + 14 + tip.offsetWidth < document.documentElement.clientWidth;
  tip.style.left = `${Math.max(4, fitsRight ? left + 14 : left - 14 - tip.offsetWidth)}px`;
  tip.style.top = `${top - tip.offsetHeight - 10 > 0 ? top - tip.offsetHeight - 10 : top + 14}px`;
}

function pointerIn(chart, event) {
  const box = chart.getBoundingClientRect();
  return [event.clientX - box.left, event.clientY - box.top];
}
