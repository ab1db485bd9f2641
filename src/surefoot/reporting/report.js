// Text from a run only ever reaches the page through textContent.
const runs = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2563b0", "#d1651a", "#2e8b57", "#9340a8", "#b03050", "#607080"];
const FIRST = ["reward", "accuracy", "teacher_kl", "loss", "entropy", "kl", "truncated", "grad_norm", "logprob_gap"];
const byId = (id) => document.getElementById(id);
const number = (value) => (value === null ? "none" : String(Number(value.toPrecision(3))));
const colour = (index) => COLOURS[index % COLOURS.length];
const duration = (seconds) => (seconds < 120 ? `${number(seconds)} s` : seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// A chart is drawn when it first comes into view.
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    watcher.unobserve(target);
    const layout = { margin: { l: 44, r: 8, t: 6, b: 24 }, showlegend: false, hovermode: "x", font: { size: 11 } };
    Plotly.newPlot(target, target.traces, layout, { displayModeBar: false, responsive: true });
  }
}, { rootMargin: "200px" });

function chart(parent, title, names) {
  const card = add(parent, "div", "card");
  add(card, "h3", "", title);
  const area = add(card, "div", "chart");
  area.traces = runs.flatMap((run, index) => names.filter((name) => run.curves[name]).map((name) => ({
    x: run.curves[name][0],
    y: run.curves[name][1],
    mode: run.curves[name][0].length < 30 ? "lines+markers" : "lines",
    line: { color: colour(index), width: 1.6, dash: names.indexOf(name) ? "dot" : "solid" },
    marker: { size: 4 },
    hovertemplate: "%{y:.4g}<extra></extra>",
  })));
  watcher.observe(area);
}

function showSummary(run, index) {
  const card = add(byId("runs"), "div", "card");
  add(card, "h3", "", run.name).style.color = colour(index);
  add(card, "div", "", `${run.steps} steps, ${run.state}`);
  for (const [name, [, values]] of Object.entries(run.curves)) {
    if (name.startsWith("score on ")) add(card, "div", "", `${name}: ${number(values[0])} → ${number(values.at(-1))}`);
  }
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

function showGroup(run, group) {
  const box = add(byId("rollouts"), "div", "group");
  const head = add(box, "div", "card");
  add(head, "div", "quiet", (runs.length > 1 ? `${run.name} · ` : "") + group.about);
  add(head, "div", "text", group.prompt);
  for (const image of group.images) Object.assign(add(head, "img"), { src: `data:image/jpeg;base64,${image}`, alt: "The prompt's image" });
  const grid = add(box, "div", "grid");
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
  const best = new Set(rewards).size > 1 ? Math.max(...rewards) : undefined;
  for (const sample of group.samples) {
    const card = add(grid, "div", sample.reward === best ? "card best" : "card");
    add(card, "h3", "", `reward ${number(sample.reward)}`);
    const parts = Object.entries(sample.rewards).map(([name, { value, status, detail }]) =>
      `${name} ${number(value)}${status === "ok" ? "" : ` (${status}: ${detail ?? ""})`}`);
    add(card, "div", "quiet", [...parts, `${sample.tokens} tokens`, ...(sample.stop === "end" ? [] : [`stopped: ${sample.stop}`])].join(" · "));
    if (sample.turns) showConversation(add(card, "div", "conversation"), sample.turns);
    else showMessage(card, sample);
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

runs.forEach(showSummary);
const names = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))];
const first = [...names.filter((name) => name.startsWith("score on ")), ...FIRST.filter((name) => names.includes(name))];
for (const name of first) chart(byId("curves"), name, [name]);
chart(byId("curves"), "seconds (dotted: sampling)", ["seconds_update", "seconds_rollout"]);
for (const name of names.filter((name) => !first.includes(name))) chart(byId("others"), name, [name]);

const steps = [...new Set(runs.flatMap((run) => run.rollouts.map((rollout) => rollout.step)))].sort((a, b) => a - b);
byId("sampled").hidden = !steps.length;
Object.assign(byId("slider"), { max: steps.length - 1, value: steps.length - 1, oninput: (event) => showRollouts(steps[event.target.value]) });
if (steps.length) showRollouts(steps.at(-1));
