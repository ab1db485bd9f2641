// The report's held-out rows, and its samples with their search.
const GROUPS_AT_ONCE = 8;
const MOST_STEPS = 200;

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

function showAnswers(parent, run, { data, steps, figure, counts, rows }) {
  const details = add(parent, "details");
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

function groupBox(run, step, group, samples) {
  const box = showPrompt(document.createDocumentFragment(), `${runs.length > 1 ? `${run.name} · ` : ""}step ${step} · ${group.about}`, group);
  const grid = add(box, "div", "grid");
  const rewards = group.samples.map((sample) => sample.reward).filter((reward) => reward !== null);
  const best = new Set(rewards).size > 1 ? Math.max(...rewards) : undefined;
  for (const sample of samples) {
    const card = add(grid, "div", sample.failed ? "card worse" : sample.reward === best ? "card best" : "card");
    add(card, "h3", "", `reward ${number(sample.reward)}`);
    showSample(card, sample);
  }
  return box;
}

function passes(group, sample) {
  const words = byId("search").value.toLowerCase();
  const texts = [group, sample, ...(sample.turns ?? [])].flatMap((each) => [each.prompt, each.about, each.reasoning, each.text]);
  const value = byId("reward").value ? sample.rewards[byId("reward").value]?.value : sample.reward;
  const within = (id, holds) => byId(id).value === "" || (typeof value === "number" && holds(byId(id).valueAsNumber));
  const ending = { "": true, failed: sample.failed, truncated: sample.stop === "length" }[byId("ending").value];
  return ending && within("least", (least) => value >= least) && within("most", (most) => value <= most) && texts.some((text) => text?.toLowerCase().includes(words));
}

// By step, each run's groups. An open page keeps the steps that a longer run's report has thinned out.
const sampled = new Map();
let boxes = new Map();
let limit = GROUPS_AT_ONCE;

function showSamples() {
  const steps = [...sampled.keys()].sort((a, b) => b - a).filter((step) => !byId("step").value || step === +byId("step").value);
  const found = steps.flatMap((step) => sampled.get(step)
    .flatMap((groups, index) => groups.map((group, at) => ({ step, index, at, group, samples: group.samples.filter((sample) => passes(group, sample)) })))
    .filter(({ samples }) => samples.length)
    .sort((a, b) => a.at - b.at));
  const keyOf = ({ step, index, at }) => `${step} ${index} ${at}`;
  // Newer samples go on top, and must not push out those that are being read.
  if (byId("rollouts").getBoundingClientRect().top < innerHeight) limit = Math.max(limit, 1 + found.findLastIndex((each) => boxes.has(keyOf(each))));
  boxes = new Map(found.slice(0, limit).map((each) => [keyOf(each), boxes.get(keyOf(each)) ?? groupBox(runs[each.index], each.step, each.group, each.samples)]));
  arrange(byId("rollouts"), [...boxes.values()]);
  byId("found").textContent = `${found.flatMap(({ samples }) => samples).length} found. The run's samples/ folder has all steps and prompts.`;
  byId("further").hidden = found.length <= limit;
}

function offer(select, values, label) {
  const offered = new Set([...select.options].map((option) => option.value));
  for (const value of values) if (!offered.has(String(value))) add(select, "option", "", label(value)).value = value;
}

function takeSamples() {
  for (const step of sampled.keys()) if (runs.every((run) => step > run.steps)) sampled.delete(step);
  if (sampled.size > MOST_STEPS) sampled.clear();
  runs.forEach((run, index) => run.rollouts.forEach(({ step, groups }) => sampled.set(step, Object.assign(sampled.get(step) ?? [], { [index]: groups }))));
  byId("sampled").hidden = !sampled.size;
  offer(byId("step"), [...sampled.keys()].sort((a, b) => a - b), (step) => `step ${step}`);
  offer(byId("reward"), new Set([...sampled.values()].flat(2).flatMap((group) => Object.keys(group.samples[0].rewards))), String);
  showSamples();
}

byId("filters").oninput = () => {
  boxes.clear();
  limit = GROUPS_AT_ONCE;
  showSamples();
};
byId("further").onclick = () => {
  limit += 2 * GROUPS_AT_ONCE;
  showSamples();
};
