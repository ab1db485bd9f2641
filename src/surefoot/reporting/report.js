// Fills the report, and follows a run that is under way.
const POLL_MS = 3000;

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

function showSummary(parent, run, index) {
  const card = add(parent, "div", "card");
  add(card, "h3", "", run.name).style.color = colour(index);
  add(card, "div", "", `${run.steps} steps, ${run.state}`);
  for (const line of run.outcome) add(card, "div", "outcome", line);
  marks().forEach((mark, at) => {
    if (mark.index === index) add(card, "div", "outcome", `Mark ${at + 1}, after step ${mark.step}: ${mark.text}`).style.color = colour(index);
  });
  const sampling = run.seconds.seconds_rollout ? `sampling ${duration(run.seconds.seconds_rollout)}, ` : "";
  add(card, "div", "quiet", `${sampling}updates ${duration(run.seconds.seconds_update)}`);
}

function showWarnings(parent, run) {
  const whose = runs.length > 1 ? `${run.name}: ` : "";
  if (run.diagnosis) add(parent, "div", "card stop", whose + run.diagnosis);
  for (const { message } of run.warnings) add(parent, "div", "card warning", whose + message);
}

function showSettings(parent, run) {
  const settings = add(parent, "details");
  add(settings, "summary", "", `Settings of ${run.name}`);
  add(settings, "pre", "card", run.settings);
}

// Draws a part again only if what it shows has changed, and keeps what the reader has opened or closed.
function refill(id, shownOf, show) {
  const part = byId(id);
  const shown = JSON.stringify(runs.map(shownOf));
  if (part.shown === shown) return;
  part.shown = shown;
  const wasOpen = [...part.querySelectorAll("details")].map((details) => details.open);
  part.replaceChildren();
  runs.forEach((run, index) => show(part, run, index));
  part.querySelectorAll("details").forEach((details, at) => (details.open = wasOpen[at] ?? details.open));
}

// The run's update file calls this.
function update(latest) {
  const stateOf = (each) => JSON.stringify(each.map((run) => [run.steps, run.state, run.outcome, run.warnings, run.diagnosis]));
  if (stateOf(latest) === stateOf(runs)) return;
  runs = latest;
  refill("runs", (run) => [run.steps, run.state, run.outcome], showSummary);
  refill("warnings", (run) => [run.warnings, run.diagnosis], showWarnings);
  refill("settings", (run) => run.settings, showSettings);
  refill("rows", (run) => run.answers, (part, run) => run.answers.forEach((answers) => showAnswers(part, run, answers)));
  byId("answers").hidden = !byId("rows").children.length;
  showCharts();
  takeSamples();
}

function poll(file) {
  if (runs[0].state === "finished") return;
  const script = add(document.head, "script");
  script.onload = script.onerror = () => {
    script.remove();
    setTimeout(poll, POLL_MS, file);
  };
  script.src = `${file}?${Date.now()}`;
}

update(JSON.parse(byId("data").textContent));
const comparison = JSON.parse(byId("table").textContent);
if (comparison) showComparison(comparison);
if (document.body.dataset.update) setTimeout(poll, POLL_MS, document.body.dataset.update);
