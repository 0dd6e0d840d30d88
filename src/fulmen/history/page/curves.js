// A chart of one metric over the steps, with a line for each run that is shown.

// A moving average that starts at the first value, and leaves a constant exactly as it is.
function smoothed(values, weight) {
  let [mean, count] = [0, 0];
  return values.map((value) => {
    if (value === null) return null;
    count = weight * count + 1;
    return (mean += (value - mean) / count);
  });
}

function indexNear(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) steps[(low + high) >> 1] < step ? (low = (low + high) >> 1) : (high = (low + high) >> 1);
  return step - steps[low] <= steps[high] - step ? low : high;
}

class CurveChart {
  constructor(metric) {
    this.metric = metric;
    this.lines = [];
    this.note = html("small");
    this.node = html("div", {
      class: "chart", tabindex: 0, role: "application", "aria-label": `${metric.name} by step. The arrow keys read its values.`,
      pointerdown: (event) => this.press(event),
      pointermove: (event) => this.move(event),
      pointerup: (event) => this.release(event),
      pointercancel: () => this.leave(),
      pointerleave: (event) => event.pointerType === "mouse" && this.leave(),
      dblclick: () => change({ zoom: [] }),
      keydown: (event) => this.key(event),
      blur: () => this.leave(),
    });
    this.section = html("section", { "data-metric": metric.name }, html("h2", {}, html("span", {}, metric.name), this.note), this.node);
  }

  draw(shown) {
    const [width, height] = (this.size = [this.node.clientWidth, this.node.clientHeight]);
    const weight = this.metric.kind === "gauge" ? 0 : view.smooth; // a schedule has no noise to remove
    this.lines = shown.filter((run) => run.curves.has(this.metric.name)).map((run) => {
      const raw = run.curves.get(this.metric.name);
      const smooth = weight ? { x: raw.meanX ?? raw.x, y: smoothed(raw.meanY ?? raw.y, weight) } : null;
      return { run, raw, smooth: smooth?.x.length ? smooth : null, isBest: run === shown[0] && scoreOf(run) !== null };
    });
    const ends = this.lines.flatMap(({ raw, run }) => [Math.min(0, raw.x[0]), raw.x.at(-1), run.stepOf("diverged") ?? 0]);
    this.steps = view.zoom.length ? view.zoom : [Math.min(0, ...ends), Math.max(1, ...ends)];
    this.x = scale(this.steps, MARGIN.left, width - MARGIN.right, { padding: 0.01 });
    this.y = scale(this.range(), height - MARGIN.bottom, MARGIN.top, { isLog: view.log });

    const [base, plot] = layer("lines", width, height);
    const [over, overPlot] = layer("over", width, height);
    plot.append(...this.lines.map((line) => this.shape(line)).reverse());
    const labels = this.x.ticks(90).filter(Number.isInteger).map((tick) => [this.x(tick), stepText(tick)]);
    this.node.replaceChildren(frame(width, height, this.y, labels), base, over);
    this.over = overPlot;
    this.cursor = null;
    const cut = this.lines.filter(({ raw }) => raw.y.some((y, at) => y !== null && this.x.holds(raw.x[at]) && !this.y.holds(y)));
    const notes = [this.metric.kind === "batch" && "by batch", weight && `bold: smoothed by ${weight}, faint: as logged`];
    notes.push(cut.length && `${cut.length} ${cut.length > 1 ? "runs leave" : "run leaves"} the chart`);
    this.note.textContent = notes.filter(Boolean).join(" \u00b7 ");
  }

  // A run that has diverged counts only if there is no other.
  range() {
    const sound = this.lines.filter(({ run }) => view.outliers || run.stepOf("diverged") === undefined);
    const series = (sound.length ? sound : this.lines).map(({ run, raw }) => {
      const end = (!view.outliers && run.stepOf("diverged")) || Infinity;
      const inView = raw.y.filter((y, at) => y !== null && raw.x[at] < end && this.x.holds(raw.x[at]));
      return view.log ? inView.filter((y) => y > 0).map(Math.log10) : inView;
    });
    const kept = this.metric.kind === "gauge" ? series.flatMap((it) => (it.length ? [Math.min(...it), Math.max(...it)] : [])) : [];
    return usualRange(series, [...kept, ...(series[0]?.slice(-1) ?? [])]);
  }

  // Where a value is drawn, or the edge of the plot if it lies outside.
  heightOf(value) {
    const y = this.y(value);
    return Math.min(Math.max(Number.isNaN(y) ? Infinity : y, MARGIN.top), this.size[1] - MARGIN.bottom);
  }

  path(curve) {
    let [text, command] = ["", "M"];
    const [first, last] = this.steps.map((step) => indexNear(curve.x, step));
    for (let at = Math.max(0, first - 1); at <= Math.min(last + 1, curve.x.length - 1); at += 1) {
      const y = curve.y[at] === null ? NaN : this.y(curve.y[at]);
      if (Number.isFinite(y)) text += `${command}${this.x(curve.x[at]).toFixed(1)} ${Math.min(Math.max(y, -1e4), 1e4).toFixed(1)}`;
      command = Number.isFinite(y) ? "L" : "M";
    }
    return text;
  }

  shape({ run, raw, smooth, isBest }, isLit = false) {
    const stroke = run.colour;
    const group = svg("g", { "data-run": run.name },
      Boolean(smooth) && svg("path", { class: "raw", stroke, d: this.path(raw) }),
      svg("path", { class: isBest && raw.x.length < 200 ? "line best" : "line", stroke, d: this.path(smooth ?? raw) }));
    if (raw.x.length === 1 && raw.y[0] !== null) group.append(symbol("dot", this.x(raw.x[0]), this.heightOf(raw.y[0]), stroke));
    for (const [what, step] of run.marks) {
      if (what === "checkpoint" && !(this.metric.kind === "whole" && (isBest || isLit))) continue;
      const before = raw.y.findLast((y, at) => y !== null && raw.x[at] <= step);
      if (before === undefined && what !== "diverged") continue;
      group.append(symbol(what, this.x(Math.min(step, what === "diverged" ? step : raw.x.at(-1))), before === undefined ? MARGIN.top : this.heightOf(before), stroke));
    }
    return group;
  }

  light(lit) {
    const lines = this.lines.filter(({ run }) => lit.includes(run));
    this.node.classList.toggle("dimmed", lines.length > 0 && lines.length < this.lines.length);
    this.over?.replaceChildren(...lines.map((line) => this.shape(line, true)));
  }

  point(line, at) {
    const [step, value] = [line.raw.x[at], line.raw.y[at]];
    const [x, y] = [this.x(step), value === null ? MARGIN.top : this.heightOf(value)];
    const mean = line.smooth?.y[indexNear(line.smooth.x, step)] ?? null;
    this.cursor = { line, at };
    highlight([line.run]);
    this.dot?.remove();
    this.over.append((this.dot = symbol("dot", x, y, line.run.colour)));
    const values = `logged ${value === null ? "NaN or infinite" : asText(value)}${mean === null ? "" : `, smoothed ${asText(mean)}`}`;
    showTip(this.node, x, y, line.run, [`step ${step}: ${values}`]);
  }

  pointNear(x, y) {
    const step = this.x.invert(x);
    let nearest = { distance: Infinity };
    for (const line of this.lines) {
      const { x: steps, y: values } = line.smooth ?? line.raw;
      const at = indexNear(steps, step);
      const distance = Math.hypot(this.x(steps[at]) - x, (values[at] === null ? MARGIN.top : this.heightOf(values[at])) - y);
      if (distance < nearest.distance) nearest = { distance, line };
    }
    if (nearest.line) this.point(nearest.line, indexNear(nearest.line.raw.x, step));
  }

  leave() {
    this.cursor = this.dragFrom = null;
    this.dot?.remove();
    this.band?.remove();
    highlight([]);
  }

  // Only a mouse zooms by dragging. A finger scrolls the page, and a tap reads a value.
  press(event) {
    if (event.pointerType !== "mouse" || event.button) return;
    [this.dragFrom] = pointerIn(this.node, event);
    this.node.setPointerCapture(event.pointerId);
  }

  move(event) {
    if (event.pointerType === "touch" || !this.over) return;
    const [x, y] = pointerIn(this.node, event);
    if (!this.dragFrom || Math.abs(x - this.dragFrom) < 8) return this.pointNear(x, y);
    this.band?.remove();
    const box = { x: Math.min(x, this.dragFrom), width: Math.abs(x - this.dragFrom), y: 0, height: this.size[1] };
    this.over.append((this.band = svg("rect", { ...box, fill: "#0b62d622" })));
  }

  release(event) {
    const [[x, y], from] = [pointerIn(this.node, event), this.dragFrom];
    this.dragFrom = null;
    if (event.pointerType === "touch") this.pointNear(x, y);
    else if (from && Math.abs(x - from) >= 8) this.zoom(...[from, x].map(this.x.invert).sort(compare));
  }

  zoom(low, high) {
    change({ zoom: [Math.floor(low), Math.ceil(high)] });
  }

  key(event) {
    if (!this.lines.length || event.altKey || event.ctrlKey || event.metaKey) return;
    let { line, at } = this.cursor ?? { line: this.lines[0], at: indexNear(this.lines[0].raw.x, this.steps[1]) };
    const [step, span, stride] = [line.raw.x[at], this.steps[1] - this.steps[0], this.cursor ? (event.shiftKey ? 20 : 1) : 0];
    const toRun = (by) => {
      line = this.lines.at((this.lines.indexOf(line) + Math.sign(by)) % this.lines.length);
      at = indexNear(line.raw.x, step);
    };
    const actions = {
      ArrowLeft: () => (at -= stride),
      ArrowRight: () => (at += stride),
      Home: () => (at = 0),
      End: () => (at = Infinity),
      ArrowUp: () => toRun(-stride),
      ArrowDown: () => toRun(stride),
      Enter: () => pin(line.run),
      "+": () => this.zoom(step - (step - this.steps[0]) / 2, step + Math.max(1, (this.steps[1] - step) / 2)),
      "-": () => (view.zoom[0] > 0 ? this.zoom(Math.max(0, this.steps[0] - span / 2), this.steps[1] + span / 2) : change({ zoom: [] })),
    };
    if (event.key === "Escape") this.leave();
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
    const [first, last] = this.steps.map((end) => indexNear(line.raw.x, end));
    this.point(this.lines.find(({ run }) => run === line.run), Math.min(Math.max(at, first), last));
  }
}
