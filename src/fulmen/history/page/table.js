// The table of runs. Its rows are made once and then only moved, so that the keyboard's focus stays where it is.
const MOST_METRIC_COLUMNS = 12;

function metricColumn(name) {
  const text = (run) => {
    const { value, step } = run.values.get(name) ?? {};
    if (value === undefined || value === null) return value === null ? "\u2013" : "";
    return step === null || metricNamed(name).kind !== "whole" ? asText(value) : `${asText(value)} @${step}`;
  };
  return { key: `metric:${name}`, title: name, text, value: (run) => run.values.get(name)?.value, kind: () => (name === view.score ? "score" : undefined) };
}

function columns() {
  const whole = data.metrics.filter(({ kind }) => kind === "whole");
  const metrics = (whole.length ? whole : data.metrics.filter(({ kind }) => kind === "batch")).map(({ name }) => name);
  const file = (run) => run.checkpoint?.split(/[\\/]/).at(-1) ?? "";
  return [
    ...(view.score ? [metricColumn(view.score)] : []),
    { key: "status", title: "status", value: (run) => run.state, text: (run) => [run.state, ...run.notes].join(": "), kind: (run) => run.status },
    ...data.settings.map((title, at) => ({ key: `setting:${title}`, title, value: (run) => run.settings[at] })),
    ...metrics.filter((name) => name !== view.score).slice(0, MOST_METRIC_COLUMNS).map(metricColumn),
    { key: "step", title: "step", value: (run) => run.step },
    { key: "checkpoint", title: "checkpoint", value: file, hint: (run) => run.checkpoint ?? "", kind: () => "file" },
  ];
}

function tick(some, isOn) {
  const names = some.map((run) => run.name);
  change({ off: [...view.off.filter((name) => !names.includes(name)), ...(isOn ? [] : names)] });
}

const table = { columns: [], score: null };
function buildTable() {
  table.score = view.score;
  table.columns = [{ key: "run", title: "run", value: (run) => run.name }, ...columns()];
  table.all = html("input", { type: "checkbox", "aria-label": "Draw all runs", change: (event) => tick(runs.filter(passesFilters), event.target.checked) });
  for (const column of table.columns) {
    const sort = () => change({ sort: column.key, descending: column.header.ariaSort === "ascending" });
    column.header = html("th", { scope: "col" }, column.key === "run" && table.all, html("button", { click: sort }, column.title));
  }
  document.querySelector("thead").replaceChildren(html("tr", {}, table.columns.map((column) => column.header)));
  for (const run of runs) {
    run.box = html("input", { type: "checkbox", "aria-label": `Draw ${run.name}`, change: (event) => tick([run], event.target.checked) });
    run.swatch = swatch(GREY);
    const cells = table.columns.slice(1).map((column) => {
      const text = column.text?.(run) ?? asText(column.value(run));
      return html("td", { class: column.kind?.(run), title: column.hint?.(run) ?? (text.length > 20 ? text : undefined) }, text);
    });
    const events = { mouseenter: () => highlight([run]), mouseleave: () => highlight([]), focusin: () => highlight([run]), focusout: () => highlight([]) };
    const click = (event) => event.target !== run.box && getSelection().isCollapsed && pin(run);
    run.row = html("tr", { ...events, click }, html("th", { scope: "row", title: run.path }, run.box, run.swatch, run.name), cells);
  }
}

function renderTable(listed) {
  if (table.score !== view.score) buildTable();
  const column = table.columns.find(({ key }) => key === view.sort);
  const isDescending = column ? view.descending : metricNamed(view.score)?.mode === "max";
  for (const { key, header } of table.columns) {
    header.ariaSort = key === (column?.key ?? `metric:${view.score}`) ? (isDescending ? "descending" : "ascending") : null;
  }
  const isEmpty = (run) => (column.value(run) ?? "") === ""; // such rows go last either way
  const order = (a, b) => isEmpty(a) - isEmpty(b) || (isDescending ? -1 : 1) * compare(column.value(a), column.value(b));
  const rows = (column ? [...listed].sort(order) : listed).map((run) => run.row);
  const body = document.querySelector("tbody");
  if (rows.length !== body.rows.length || rows.some((row, at) => row !== body.rows[at])) body.replaceChildren(...rows);
  for (const run of listed) {
    run.box.checked = !view.off.includes(run.name);
    run.row.classList.toggle("off", !run.box.checked);
    run.swatch.style.background = run.colour;
  }
  table.all.checked = listed.every((run) => run.box.checked);
}
