// Small charts of the score against each setting, so that one sees which setting matters.
const MOST_CATEGORIES = 8;

// What is left of some numbers, one for each run, once the mean of each of a setting's values is taken out.
// A setting with many values is cut into four ranges.
function without(setting, ranked, numbers) {
  const values = [...new Set(ranked.map((run) => run.settings[setting]))].sort(compare);
  const isCut = values.length > MOST_CATEGORIES && values.every((value) => typeof value === "number");
  const keys = ranked.map((run) => values.indexOf(run.settings[setting])).map((at) => (isCut ? Math.floor((4 * at) / values.length) : at));
  const groups = [];
  keys.forEach((key, at) => (groups[key] ??= []).push(numbers[at]));
  const means = groups.map((group) => group.reduce((sum, it) => sum + it, 0) / group.length);
  return { setting, left: numbers.map((it, at) => it - means[keys[at]]), used: groups.length - 1 };
}

// For each setting, the share of the variance of the runs' ranks that it explains beyond the settings that explain
// more, less what chance would give (the gain in adjusted R squared). With ranks, one diverged run cannot decide it.
function effectsOf(settings, ranked) {
  const ranks = ranked.map((run) => ranked.findIndex((other) => scoreOf(other) === scoreOf(run)));
  const mean = ranks.reduce((sum, it) => sum + it, 0) / ranks.length;
  let [left, freedom] = [ranks.map((rank) => rank - mean), ranked.length - 1];
  const variance = (numbers, degrees) => numbers.reduce((sum, it) => sum + it * it, 0) / degrees;
  const [whole, effects] = [variance(left, freedom), new Map()];
  while (whole > 0) {
    const tried = settings.filter((it) => !effects.has(it)).map((it) => without(it, ranked, left)).filter(({ used }) => used < freedom);
    const [best] = tried.sort((a, b) => variance(a.left, freedom - a.used) - variance(b.left, freedom - b.used));
    if (!best) break;
    const gain = Math.max(0, variance(left, freedom) - variance(best.left, freedom - best.used)) / whole;
    effects.set(best.setting, gain);
    if (gain) [left, freedom] = [best.left, freedom - best.used];
  }
  return effects;
}

class EffectChart {
  constructor(setting) {
    this.setting = setting;
    this.points = [];
    this.note = html("small");
    const near = (event) => this.pointNear(...pointerIn(this.node, event));
    this.node = html("div", {
      class: "chart", tabindex: 0, role: "application", "aria-label": `The score by ${data.settings[setting]}. The arrow keys read its values.`,
      pointermove: (event) => event.pointerType !== "touch" && near(event),
      pointerup: near,
      pointerleave: (event) => event.pointerType === "mouse" && highlight([]),
      keydown: (event) => this.key(event),
      blur: () => highlight([]),
    });
    this.section = html("div", { class: "effect" }, html("h3", {}, html("span", {}, data.settings[setting]), this.note), this.node);
  }

  // A function from a value to its pixel, and the labels.
  across(values, width) {
    const [left, right] = [MARGIN.left, width - MARGIN.right];
    if (values.length > MOST_CATEGORIES && values.every((value) => typeof value === "number")) {
      const isLog = values[0] > 0 && values.at(-1) > 30 * values[0];
      const x = scale([values[0], values.at(-1)].map(isLog ? Math.log10 : Number), left, right, { isLog });
      return [x, x.ticks(70).map((tick) => [x(tick), asText(tick)]), 0];
    }
    const slot = (right - left) / values.length;
    const x = (value) => left + slot * (values.indexOf(value) + 0.5);
    const texts = values.map((value) => (value === null ? "none" : asText(value, 3)));
    const needed = values.every((value) => typeof value === "number") ? 6.5 * Math.max(...texts.map((it) => it.length)) : 30;
    const every = Math.ceil(needed / slot);
    const letters = Math.floor((slot * every) / 6.5);
    const labels = texts.map((text, at) => [x(values[at]), text.length > letters ? `\u2026${text.slice(1 - letters)}` : text]);
    return [x, labels.filter((_, at) => at % every === 0), Math.min(slot / 2, 20)];
  }

  draw(shown) {
    const [width, height] = [this.node.clientWidth, this.node.clientHeight];
    const scored = shown.filter((run) => scoreOf(run) !== null || run.stepOf("diverged") !== undefined);
    const scores = scored.map(scoreOf).filter((score) => score !== null && (!view.log || score > 0)).map(view.log ? Math.log10 : Number);
    const sorted = ascending(scores);
    const middle = [quantile(sorted, 0.25), sorted[Math.floor(0.75 * (sorted.length - 1))]];
    const reach = view.outliers ? Infinity : Math.max(4 * Math.abs(middle[1] - middle[0]), Math.abs(middle[0]) / 2) || Infinity;
    const usual = scores.filter((score, rank) => !rank || (score >= middle[0] - reach && score <= middle[1] + reach));
    const y = scale(usual.length ? [Math.min(...usual), Math.max(...usual)] : [0, 1], height - MARGIN.bottom, MARGIN.top, { isLog: view.log, padding: 0.12 });
    const [x, labels, spread] = this.across([...new Set(scored.map((run) => run.settings[this.setting]))].sort(compare), width);
    const isLowGood = metricNamed(view.score)?.mode !== "max";
    this.points = scored.map((run) => {
      const score = scoreOf(run);
      const isInside = score !== null && y.holds(score);
      const isAbove = score === null ? isLowGood : y(score) < MARGIN.top;
      const what = run.stepOf("diverged") !== undefined ? "diverged" : isInside ? "dot" : isAbove ? "above" : "below";
      const aside = spread * (((runs.indexOf(run) * 0.618) % 1) - 0.5); // so that runs with one value do not hide each other
      return { run, what, x: x(run.settings[this.setting]) + aside, y: isInside ? y(score) : isAbove ? MARGIN.top : height - MARGIN.bottom };
    });
    const [base, plot] = layer("lines", width, height);
    const [over, overPlot] = layer("over", width, height);
    plot.append(...this.points.map((it) => symbol(it.what, it.x, it.y, it.run.colour)).reverse());
    this.node.replaceChildren(frame(width, height, y, labels), base, over);
    this.over = overPlot;
  }

  light(lit) {
    const points = this.points.filter(({ run }) => lit.includes(run));
    this.node.classList.toggle("dimmed", points.length > 0);
    this.over?.replaceChildren(...points.map((it) => symbol(it.what, it.x, it.y, it.run.colour)));
  }

  point(point) {
    if (!(this.cursor = point)) return;
    highlight([point.run]);
    showTip(this.node, point.x, point.y, point.run, [`${view.score} = ${asText(scoreOf(point.run)) || "none"}`]);
  }

  pointNear(x, y) {
    const distance = (point) => Math.hypot(point.x - x, point.y - y);
    this.point([...this.points].sort((a, b) => distance(a) - distance(b))[0]);
  }

  key(event) {
    if (event.key === "Enter" && this.cursor) pin(this.cursor.run);
    if (!event.key.startsWith("Arrow") || event.altKey) return;
    event.preventDefault();
    const at = this.points.findIndex(({ run }) => run === this.cursor?.run);
    this.point(this.points.at(at < 0 ? 0 : (at + (/Left|Up/.test(event.key) ? -1 : 1)) % this.points.length));
  }
}
