// The report's charts. Text from a run only ever reaches the page through textContent.
let runs = [];
const COLOURS = ["#2563b0", "#d1651a", "#2e8b57", "#9340a8", "#b03050", "#607080"];
const WITH_REWARDS = ["reward", /^reward\/[^/]+$/, "teacher_kl", "signal", "length", "failed", "truncated", "entropy", "kl", "value_loss"];
const WITHOUT = ["loss", "accuracy", "margin", "teacher_kl", "grad_norm"];
const SHARE = /^(accuracy|truncated|empty|similarity|clipped|masked|pass@\d+)( on |$)/;
const byId = (id) => document.getElementById(id);
const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
const colour = (index) => COLOURS[index % COLOURS.length];
const duration = (seconds) => (seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Where a run branched or was changed. A chart shows only each mark's number, since Plotly would read markup in text.
const marks = () => runs.flatMap((run, index) => run.marks.map((mark) => ({ ...mark, index })));

function marksOn(name) {
  const shapes = [];
  const annotations = [];
  marks().forEach(({ step, index }, at) => {
    if (!runs[index].curves[name]) return;
    const line = { color: colour(index), width: 1, dash: "dash" };
    const yshift = -12 * annotations.filter(({ x }) => x === step).length;
    shapes.push({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line });
    annotations.push({ x: step, yref: "paper", y: 1, yshift, xanchor: "left", showarrow: false, text: `${at + 1}`, font: { color: line.color } });
  });
  return { shapes, annotations };
}

// A chart is drawn only while it is near the window. `uirevision` keeps the reader's zoom.
function draw(area) {
  if (!area.isNear || !area.pending) return;
  const { traces, layout } = area.pending;
  area.pending = null;
  const common = { margin: { l: 44, r: 8, t: 6, b: 24 }, showlegend: false, hovermode: "x", font: { size: 11 }, uirevision: 1 };
  Plotly.react(area, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) draw(Object.assign(target, { isNear: isIntersecting }));
}, { rootMargin: "200px" });

function tracesOf(run, index, name) {
  if (!run.curves[name]) return [];
  const [x, y] = run.curves[name];
  const line = { color: colour(index), width: 1.6 };
  const curve = { x, y, line, mode: x.length < 30 ? "lines+markers" : "lines", marker: { size: 4 }, hovertemplate: "%{y:.4g}<extra></extra>" };
  if (!run.errors[name]) return [curve];
  // A band needs two points, and a run may have only its first evaluation for a long time.
  if (x.length === 1) return [{ ...curve, error_y: { type: "constant", value: 2 * (run.errors[name][x[0]] ?? 0), color: line.color } }];
  const edge = (sign) => ({ x, y: y.map((value, at) => value + 2 * sign * (run.errors[name][x[at]] ?? 0)), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
  return [edge(-1), { ...edge(1), fill: "tonexty", fillcolor: `${colour(index)}26` }, curve];
}

// An axis has 0 in it, or noise would fill the chart. A loss falls so far at first that a later rise would not show.
function axisFor(name, traces) {
  const values = traces.flatMap((trace) => trace.y);
  const lowest = Math.min(...values);
  const highest = Math.max(...values);
  if (/^loss( on |$)/.test(name) && lowest > 0 && highest > 10 * lowest) return { type: "log", tickformat: "~g", dtick: highest > 200 * lowest ? 1 : "D2" };
  return SHARE.test(name) ? { range: [-0.03, 1.03] } : { rangemode: "tozero" };
}

const cards = new Map();

function chart(parent, name) {
  if (!cards.has(name)) {
    const card = add(parent, "div", "card");
    cards.set(name, { card, heading: add(card, "h3"), area: add(card, "div", "chart") });
    watcher.observe(cards.get(name).area);
  }
  const { card, heading, area } = cards.get(name);
  const traces = runs.flatMap((run, index) => tracesOf(run, index, name));
  const yaxis = axisFor(name, traces);
  heading.textContent = name + (runs.some((run) => run.errors[name]) ? " (± 2 standard errors)" : "") + (yaxis.type ? " (log scale)" : "");
  const last = Math.max(1, ...traces.map((trace) => trace.x.at(-1)));
  const xaxis = { zeroline: false, ...(last < 6 && { dtick: 1, range: [-0.2, last + 0.2] }) };
  area.pending = { traces, layout: { ...marksOn(name), xaxis, yaxis } };
  draw(area);
  return card;
}

// Moves only the children that are out of place, since a move resets what the reader has scrolled or selected.
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, at) => parent.children[at] === child || parent.insertBefore(child, parent.children[at] ?? null));
}

function showCharts() {
  const all = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
  const pointsOf = (name) => JSON.stringify(runs.map((run) => run.curves[name]));
  // The only reward, or the only source, is the total again.
  const totalOf = (name) => name.replace(/^reward\/[^/]+ on /, "score on ").replace(/^(reward\/[^/]+|source\/.*)$/, "reward");
  const names = all.filter((name) => totalOf(name) === name || pointsOf(totalOf(name)) !== pointsOf(name));
  const matching = (wanted) => names.filter((name) => (wanted.test ? wanted.test(name) : name === wanted));
  const leading = [...runs.flatMap((run) => run.held_out), ...(all.includes("reward") ? WITH_REWARDS : WITHOUT), "seconds"];
  const first = [...new Set(leading.flatMap(matching))];
  arrange(byId("curves"), first.map((name) => chart(byId("curves"), name)));
  arrange(byId("others"), names.filter((name) => !first.includes(name)).map((name) => chart(byId("others"), name)));
}
