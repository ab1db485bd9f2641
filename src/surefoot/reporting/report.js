// Text from a run only ever reaches the page through textContent.
const runs = JSON.parse(document.getElementById("data").textContent);
const comparison = JSON.parse(document.getElementById("table").textContent);
const COLOURS = ["#2563b0", "#d1651a", "#2e8b57", "#9340a8", "#b03050", "#607080"];
const FIRST = ["reward", "accuracy", "teacher_kl", "loss", "entropy", "kl", "truncated", "grad_norm", "logprob_gap"];
const byId = (id) => document.getElementById(id);
const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
const colour = (index) => COLOURS[index % COLOURS.length];
const duration = (seconds) => (seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Where a run branched or was changed. A chart shows only each mark's number, since Plotly would read markup in text.
const marks = runs.flatMap((run, index) => run.marks.map((mark) => ({ ...mark, index })));

function marksOn(names) {
  const shapes = [];
  const annotations = [];
  marks.forEach(({ step, index }, at) => {
    if (!names.some((name) => runs[index].curves[name])) return;
    const line = { color: colour(index), width: 1, dash: "dash" };
    const yshift = -12 * annotations.filter(({ x }) => x === step).length;
    shapes.push({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line });
    annotations.push({ x: step, yref: "paper", y: 1, yshift, xanchor: "left", showarrow: false, text: `${at + 1}`, font: { color: line.color } });
  });
  return { shapes, annotations };
}

// A chart is drawn when it first comes into view.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    watcher.unobserve(target);
    const layout = { margin: { l: 44, r: 8, t: 6, b: 24 }, showlegend: false, hovermode: "x", font: { size: 11 } };
    Plotly.newPlot(target, target.traces, { ...layout, ...target.layout }, { displayModeBar: false, responsive: true });
  }
}, { rootMargin: "200px" });

function chart(parent, title, names) {
  if (!runs.some((run) => names.some((name) => run.curves[name]))) return;
  const card = add(parent, "div", "card");
  const heading = add(card, "h3", "", title);
  const area = add(card, "div", "chart");
  area.traces = runs.flatMap((run, index) => names.filter((name) => run.curves[name]).map((name) => ({
    x: run.curves[name][0],
    y: run.curves[name][1],
    mode: run.curves[name][0].length < 30 ? "lines+markers" : "lines",
    line: { color: colour(index), width: 1.6, dash: names.indexOf(name) ? "dot" : "solid" },
    marker: { size: 4 },
    hovertemplate: "%{y:.4g}<extra></extra>",
  })));
  area.layout = marksOn(names);
  // A loss falls so far in the first steps that a later rise would not show.
  const values = area.traces.flatMap((trace) => trace.y);
  const lowest = Math.min(...values);
  if (/^loss( on |$)/.test(title) && lowest > 0 && Math.max(...values) > 10 * lowest) {
    area.layout.yaxis = { type: "log", tickformat: "~g", dtick: Math.max(...values) > 200 * lowest ? 1 : "D2" };
    heading.textContent += " (log scale)";
  }
  watcher.observe(area);
}

function showComparison({ labels, sections, note }) {
  byId("comparison").hidden = false;
  const table = add(byId("comparison"), "table");
  const head = add(add(table, "thead"), "tr");
  add(head, "th");
  labels.forEach((label, index) => (add(head, "th", "", label).style.color = colour(index)));
  for (const rows of sections) {
    const body = add(table, "tbody");
    for (const cells of rows) {
      const row = add(body, "tr");
      for (const cell of cells) add(row, "td", "", cell);
    }
  }
  add(byId("comparison"), "div", "quiet", note);
}

function showSummary(run, index) {
  const card = add(byId("runs"), "div", "card");
  add(card, "h3", "", run.name).style.color = colour(index);
  add(card, "div", "", `${run.steps} steps, ${run.state}`);
  for (const line of run.outcome) add(card, "div", "outcome", line);
  marks.forEach((mark, at) => {
    if (mark.index === index) add(card, "div", "outcome", `Mark ${at + 1}, after step ${mark.step}: ${mark.text}`).style.color = colour(index);
  });
  add(card, "div", "quiet", `sampling ${duration(run.seconds.seconds_rollout)}, updates ${duration(run.seconds.seconds_update)}`);
  const whose = runs.length > 1 ? `${run.name}: ` : "";
  if (run.diagnosis) add(byId("warnings"), "div", "card stop", whose + run.diagnosis);
  for (const { message } of run.warnings) add(byId("warnings"), "div", "card warning", whose + message);
  const settings = add(byId("settings"), "details");
  add(settings, "summary", "", `Settings of ${run.name}`);
  add(settings, "pre", "card", run.settings);
}

function showMessage(parent, { reasoning, text }) {
  if (reasoning) add(parent, "div", "text quiet", reasoning);
  add(parent, "div", "text", text);
}

function showConversation(parent, turns) {
  for (const turn of turns) {
    if (turn.fork) add(parent, "div", "fork", `Fork: ${turn.fork}`);
    const box = add(parent, "div", turn.role === "assistant" ? "turn assistant" : "turn");
    add(box, "div", "quiet", turn.role);
    showMessage(box, turn);
  }
}

function showPrompt(parent, about, { prompt, images = [] }) {
  const box = add(parent, "div", "group");
  const head = add(box, "div", "card");
  add(head, "div", "quiet", about);
  add(head, "div", "text", prompt);
  for (const image of images) Object.assign(add(head, "img"), { src: `data:image/jpeg;base64,${image}`, alt: "The prompt's image" });
  return box;
}

function showSample(card, sample) {
  const parts = Object.entries(sample.rewards).map(([name, { value, status, detail }]) =>
    `${name} ${number(value)}${status === "ok" ? "" : ` (${status}: ${detail ?? ""})`}`);
  add(card, "div", "quiet", [...parts, `${sample.tokens} tokens`, ...(sample.stop === "end" ? [] : [`stopped: ${sample.stop}`])].join(" · "));
  if (sample.turns) showConversation(add(card, "div", "conversation"), sample.turns);
  else showMessage(card, sample);
}

function showSide(card, { samples = [], replies = [], spans }) {
  for (const sample of samples) showSample(card, sample);
  for (const reply of replies) add(add(card, "div", "turn"), "div", "text", reply);
  if (!spans) return;
  const text = add(card, "div", "text");
  for (const [piece, isMissed] of spans) add(text, isMissed ? "mark" : "span", "", piece);
}

function showAnswers(run, { data, steps, figure, counts, rows }) {
  byId("answers").hidden = false;
  const details = add(byId("answers"), "details");
  details.open = runs.length === 1;
  const whose = runs.length > 1 ? `${run.name} on ` : "";
  add(details, "summary", "", `${whose}${data}, by ${figure}: ${counts.worse} got worse, ${counts.better} got better, ${counts.same} stayed the same`);
  if (rows[0]?.sides[1].spans) add(details, "div", "quiet", "Each row's own reply. The model would have written something else at the marked tokens.");
  for (const { kind, sides } of rows) {
    const grid = add(showPrompt(details, `${kind} · ${sides[1].about}`, sides[1]), "div", "sides");
    sides.forEach((side, at) => {
      const card = add(grid, "div", at ? { worse: "card worse", better: "card best", same: "card" }[kind] : "card");
      add(card, "h3", "", `step ${steps[at]}: ${figure} ${number(side.value)}`);
      showSide(card, side);
    });
  }
}

function showGroup(run, group) {
  const box = showPrompt(byId("rollouts"), (runs.length > 1 ? `${run.name} · ` : "") + group.about, group);
  const grid = add(box, "div", "grid");
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
  const best = new Set(rewards).size > 1 ? Math.max(...rewards) : undefined;
  for (const sample of group.samples) {
    const card = add(grid, "div", sample.reward === best ? "card best" : "card");
    add(card, "h3", "", `reward ${number(sample.reward)}`);
    showSample(card, sample);
  }
}

function showRollouts(step) {
  byId("step").textContent = `step ${step}`;
  byId("rollouts").replaceChildren();
  const shown = runs.map((run) => run.rollouts.find((rollout) => rollout.step === step)?.groups ?? []);
  for (let at = 0; shown.some((groups) => groups[at]); at++) {
    shown.forEach((groups, index) => groups[at] && showGroup(runs[index], groups[at]));
  }
}

if (comparison) showComparison(comparison);
runs.forEach(showSummary);
for (const run of runs) run.answers.forEach((answers) => showAnswers(run, answers));
const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
const first = [...new Set(runs.flatMap((run) => run.held_out)), ...FIRST.filter((name) => names.includes(name))];
for (const name of first) chart(byId("curves"), name, [name]);
chart(byId("curves"), "seconds (dotted: sampling)", ["seconds_update", "seconds_rollout"]);
for (const name of names.filter((name) => !first.includes(name))) chart(byId("others"), name, [name]);

const steps = [...new Set(runs.flatMap((run) => run.rollouts.map((rollout) => rollout.step)))].sort((a, b) => a - b);
byId("sampled").hidden = !steps.length;
Object.assign(byId("slider"), { max: steps.length - 1, value: steps.length - 1, oninput: (event) => showRollouts(steps[event.target.value]) });
if (steps.length) showRollouts(steps.at(-1));
