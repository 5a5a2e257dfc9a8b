// Draws a report from its JSON. Text from a run only ever becomes text nodes.
"use strict";

const byId = (id) => document.getElementById(id);
const { runs, comparisons, whyNoComparison, parts, breakdowns } = JSON.parse(byId("data").textContent);
const COLOURS = ["#2f7ed8", "#e8801a", "#1aa37a", "#c9518f", "#8465d6", "#a89218", "#2aa9c4", "#7f8a98"];
const POOLS = { easy: "#1aa37a", normal: "#7f8a98", hard: "#d5574b" };
const MAIN_CHARTS = {
  "reward/mean": "Reward",
  "eval/reward/mean": "Held-out reward, with its 95% interval",
  ...parts,
  teacher_kl: "KL to the teacher",
  "pairs/accuracy": "Share of pairs in the right order",
  loss: "Loss",
  entropy: "Entropy",
  "completion/mean_tokens": "Tokens in a completion",
  "time/step": "Seconds a step",
};
const PAGE = 20;

runs.forEach((run, index) => (run.colour = COLOURS[index % COLOURS.length]));
document.title = `rl report: ${runs.map((run) => run.name).join(", ")}`;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function table(headings, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const body = element("table", {}, line("th", headings), ...rows.map((cells) => line("td", cells)));
  return element("div", { className: "scroll" }, body);
}

function tag({ name, colour }) {
  const swatch = element("span", { className: "swatch" });
  swatch.style.background = colour;
  return element("span", {}, swatch, name);
}

const span = (className, text) => element("span", { className }, text);
const fixed = (value) => value?.toFixed(3) ?? "–";
const signed = (value) => (value < 0 ? "" : "+") + fixed(value);
const count = (value) => value.toLocaleString("en");
const mean = (values) => (values.length ? values.reduce((a, b) => a + b) / values.length : undefined);

function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(0)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(0)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function showRuns() {
  const trend = (text) => text?.replace("->", "→") ?? "–";
  const rows = runs.map((run) => [
    tag(run),
    run.config["model.name"] ?? "–",
    count(run.step),
    duration(run.seconds),
    count(run.launches.filter((launch) => launch.resumed).length),
    trend(run.reward),
    trend(run.heldOut),
  ]);
  byId("runs").append(table(["Run", "Model", "Steps", "Time", "Resumes", "Reward", "Held-out reward"], rows));
  const notes = runs.flatMap((run) => run.notes.map((note) => [tag(run), `: ${note}`]));
  byId("runs").append(...notes.map((note) => element("p", { className: "note" }, ...note)));
  byId("legend").append(...runs.map(tag));
}

// Charts

// Plotly reads a few HTML tags in its labels.
const plain = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

// A line never joins the rewards of two graders.
function traces(run, metric) {
  const curve = run.curves[metric];
  if (!curve) return [];
  const bounds = ["low", "high"].map((end) =>
    metric === "eval/reward/mean" ? run.curves[`eval/reward/ci_${end}`] : curve[end] && { x: curve.x, y: curve[end] },
  );
  return [0, ...curve.cuts].flatMap((start, index) => {
    const isInside = (step) => step >= start && step < (curve.cuts[index] ?? Infinity);
    const segment = ({ x, y }) => ({ x: x.filter(isInside), y: y.filter((_, at) => isInside(x[at])) });
    const line = {
      ...segment(curve),
      name: plain(run.name),
      line: { color: run.colour, width: 1.6 },
      marker: { size: 5 },
    };
    line.mode = line.x.length < 40 ? "lines+markers" : "lines";
    if (!bounds.every(Boolean)) return [line];
    const edge = { mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const [low, high] = bounds.map((bound) => ({ ...edge, ...segment(bound) }));
    if (low.x.length > 1) return [low, { ...high, fill: "tonexty", fillcolor: `${run.colour}26` }, line];
    // A band needs two points.
    const bar = { array: [high.y[0] - line.y[0]], arrayminus: [line.y[0] - low.y[0]], thickness: 1 };
    return [{ ...line, error_y: { ...bar, color: run.colour, symmetric: false } }];
  });
}

function marks(run, metric) {
  const mark = (x, dash) => {
    const line = { color: run.colour, width: 1, dash };
    return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
  };
  const starts = run.launches.filter((launch) => launch.resumed || launch.parent).map((launch) => launch.step);
  const label = { text: "new grader", textposition: "end", textangle: 0, xanchor: "left", yanchor: "top" };
  const cuts = (run.curves[metric]?.cuts ?? []).map((x) => ({ ...mark(x, "solid"), label }));
  const below = { ...label, textposition: "start", yanchor: "bottom" };
  const stages = run.stages.map((x, at) => ({ ...mark(x, "dash"), label: { ...below, text: `stage ${at + 1}` } }));
  return [...[...new Set(starts)].map((x) => mark(x, "dot")), ...cuts, ...stages.slice(1)];
}

function plot(node, data, shapes) {
  const colour = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--rule"), zeroline: false, automargin: true };
  const layout = {
    margin: { l: 44, r: 8, t: 8, b: 26 },
    font: { color: colour("--soft"), size: 11 },
    paper_bgcolor: colour("--page"),
    plot_bgcolor: colour("--page"),
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, hoverformat: "d" },
    yaxis: { ...axis, hoverformat: ".4~g", exponentformat: "e" },
    shapes,
  };
  Plotly.newPlot(node, data, layout, { responsive: true, displayModeBar: false });
}

// A chart is drawn when it first comes into view, so that the page opens at once.
const waiting = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    watcher.unobserve(target);
    setTimeout(waiting.get(target));
  }
});

function addChart(parent, caption, data, shapes) {
  const node = element("div", { className: "plot" });
  parent.append(element("figure", {}, element("figcaption", {}, ...caption), node));
  waiting.set(node, () => plot(node, data, shapes));
  watcher.observe(node);
}

function showCurves() {
  const metrics = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const add = (parent, metric, caption) => {
    const ofAll = (draw) => runs.flatMap((run) => draw(run, metric));
    addChart(byId(parent), [caption], ofAll(traces), ofAll(marks));
  };
  for (const [metric, caption] of Object.entries(MAIN_CHARTS)) {
    if (metrics.delete(metric)) add("main-charts", metric, caption);
  }
  for (const metric of [...metrics].sort()) add("other-charts", metric, metric);
}

function showPools() {
  const pools = Object.entries(POOLS).map(([name, colour]) => ({ name, colour }));
  for (const run of runs.filter((run) => pools.every(({ name }) => run.curves[`buffer/pool/${name}`]))) {
    const data = pools.map(({ name, colour }) => {
      const { x, y } = run.curves[`buffer/pool/${name}`];
      return { x, y, name, stackgroup: "pools", line: { color: colour, width: 1 } };
    });
    addChart(byId("pools"), [`Pools of ${run.name}:`, ...pools.flatMap((pool) => [" ", tag(pool)])], data, marks(run));
  }
}

function showEvaluations() {
  const rows = comparisons.map(({ base, other, before, after, interval, problems, verdict }) => [
    base,
    other,
    problems ? `${fixed(before)} → ${fixed(after)}` : "–",
    problems ? signed(after - before) : "–",
    interval ? interval.map(signed).join(" to ") : "–",
    problems ? count(problems) : "–",
    span(verdict, verdict),
  ]);
  byId("evaluations").append(
    rows.length
      ? table(["From", "To", "Reward on these problems", "Difference", "95% interval", "Problems", "Verdict"], rows)
      : element("p", {}, `There is nothing to compare. ${whyNoComparison}`),
  );
}

function showBreakdown({ run, column, steps, classes }) {
  classes.forEach((each, index) => {
    const hue = Math.round((360 * index) / classes.length);
    each.colour = classes.length <= COLOURS.length ? COLOURS[index] : `hsl(${hue}, 60%, 50%)`;
  });
  const charts = element("div", { className: "charts" });
  for (const [key, caption] of Object.entries({ trained: "Reward of all that was sampled", heldOut: "Held-out reward" })) {
    const lines = classes.map((each) => ({ ...each[key], name: plain(each.name), line: { color: each.colour, width: 1.6 } }));
    if (lines.some((line) => line.x.length)) addChart(charts, [`${caption}, by ${column}`], lines, []);
  }
  const rows = classes.map(({ change, ...each }) => [
    tag(each),
    change ? `${fixed(change.before)} → ${fixed(change.after)}` : "–",
    change?.interval ? change.interval.map(signed).join(" to ") : "–",
    change ? count(change.problems) : "–",
    change ? span(change.verdict, change.verdict) : "–",
  ]);
  const heldOut = steps.length ? `Held out, from step ${steps[0]} to ${steps[1]}` : "Held out";
  const figures = table([column, heldOut, "95% interval", "Problems", "Verdict"], rows);
  byId("rollouts").before(element("section", { className: "breakdown" }, element("h2", {}, `${run}, by ${column}`), charts, figures));
}

// Rollouts

const groups = runs.flatMap((run) =>
  run.groups.map((group) => {
    const rewards = group.rollouts.map((rollout) => rollout.reward).filter((reward) => reward !== undefined);
    const spread = rewards.length ? Math.max(...rewards) - Math.min(...rewards) : 0;
    const place = `${group.heldOut ? "Held-out, step" : "Step"} ${group.step}`;
    return { ...group, run, place, spread, reward: mean(rewards) };
  }),
);
const ORDERS = {
  latest: (group) => -group.step,
  earliest: (group) => group.step,
  lowest: (group) => group.reward ?? -Number.MAX_VALUE,
  highest: (group) => -(group.reward ?? -Number.MAX_VALUE),
  spread: (group) => -group.spread,
};
let found = [];

function searchText(group) {
  const rollouts = group.rollouts.flatMap(({ text, notes, lines = [] }) => [text, notes, ...lines.map((line) => line.text)]);
  return [group.id, group.environment, group.prompt, group.answer, ...rollouts].join("\n").toLowerCase();
}

function groupBody(group) {
  const text = (content) => element("pre", {}, content);
  const field = (label, content) => (content ? [span("label", label), text(content)] : []);
  const line = (each) => element("div", { className: `line ${each.kind}` }, span("label", each.label), text(each.text));
  const answer = (one) => ({ kind: "answer", label: "Graded answer", text: one.text });
  const said = (one) => (one.lines ? element("div", {}, ...[...one.lines, answer(one)].map(line)) : text(one.text));
  const rows = group.rollouts.map((one) => [fixed(one.reward), fixed(one.advantage), one.notes, said(one)]);
  return element(
    "div",
    {},
    ...field("Environment", group.environment),
    ...field(`Problem ${group.id}`, group.prompt || " "),
    ...field("Answer", group.answer),
    table(["Reward", "Advantage", "Status", "Completion"], rows),
  );
}

function groupView(group) {
  const place = span("label", tag({ name: group.place, colour: group.run.colour }));
  const heading = element("summary", {}, place, span("label", `reward ${fixed(group.reward)}`), group.prompt.slice(0, 300));
  const view = element("details", { className: "group" }, heading);
  view.addEventListener("toggle", () => view.append(groupBody(group)), { once: true });
  return view;
}

function showMoreGroups() {
  const shown = byId("groups").childElementCount;
  byId("groups").append(...found.slice(shown, shown + PAGE).map(groupView));
  byId("show-more").hidden = found.length <= shown + PAGE;
}

function findGroups() {
  const query = byId("search").value.trim().toLowerCase();
  const [run, place, rank] = [runs[byId("which-run").value], byId("which-step").value, ORDERS[byId("order").value]];
  found = groups
    .filter((group) => (!run || group.run === run) && (!place || group.place === place))
    .filter((group) => !query || (group.searchText ??= searchText(group)).includes(query))
    .sort((a, b) => rank(a) - rank(b));
  const samples = runs
    .filter((run) => run.cut || run.stepsShown < run.stepsLogged)
    .map((run) => {
      const steps = `${count(run.stepsShown)} of its ${count(run.stepsLogged)} steps`;
      return ` Of ${run.name}, this page holds ${run.cut ? "the first groups of " : ""}${steps}.`;
    });
  byId("found").textContent = `${count(found.length)} of ${count(groups.length)} groups.${samples.join("")}`;
  byId("groups").replaceChildren();
  showMoreGroups();
}

function showRollouts() {
  const places = new Set([...groups].sort((a, b) => a.step - b.step).map((group) => group.place));
  byId("which-run").append(new Option("All runs", ""), ...runs.map((run, index) => new Option(run.name, index)));
  byId("which-run").hidden = runs.length < 2;
  byId("which-step").append(new Option("All steps", ""), ...[...places].map((place) => new Option(place)));
  for (const id of ["search", "which-run", "which-step", "order"]) byId(id).addEventListener("input", findGroups);
  byId("show-more").addEventListener("click", showMoreGroups);
  findGroups();
}

// Config

function showSettings() {
  const onlyDifferences = runs.length > 1 && byId("only-differences").checked;
  const rows = [...new Set(runs.flatMap((run) => Object.keys(run.config)))].flatMap((key) => {
    const values = runs.map((run) => run.config[key] ?? "–");
    const differs = new Set(values).size > 1;
    return differs || !onlyDifferences ? [[span(differs ? "differs" : "", key), ...values]] : [];
  });
  byId("settings").replaceChildren(table(["Setting", ...runs.map(tag)], rows));
}

function showConfig() {
  byId("differences").hidden = runs.length < 2;
  byId("only-differences").addEventListener("input", showSettings);
  showSettings();
  const rows = runs.flatMap((run) =>
    run.launches.map(({ time, resumed, parent, step, stage, changes }) => [
      tag(run),
      time.replace("T", " "),
      resumed ? `Resumed from step ${step}` : parent ? `Started from ${parent}` : stage ? `Started stage ${stage}` : "Started",
      changes.join("\n"),
    ]),
  );
  byId("launches").append(table(["Run", "When", "What", "Changes"], rows));
}

showRuns();
showCurves();
showPools();
showEvaluations();
breakdowns.forEach(showBreakdown);
showRollouts();
showConfig();
