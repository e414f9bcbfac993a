// Names and messages come from users, so they enter the page only as text nodes.

import { drawMap, HELD } from "./map.js";

const POLL_MS = 1500;
const COLOURS = [
  "#3b82f6", "#14b8a6", "#a855f7", "#f59e0b", "#ec4899",
  "#84cc16", "#06b6d4", "#f97316", "#6366f1", "#b08968",
];
const NO_QUEUE = "#8892a0";
const MODES = { scheduling: "good", shadow: "warn", standby: "faint", loading: "faint" };

const byId = (id) => document.getElementById(id);
const byName = new Intl.Collator("en", { numeric: true }).compare;
let state = null;
let found = null; // the waiting jobs that match the filter, which may be too far back for `state`
let selected = "";
let nodeAt = () => undefined;
let colours = new Map();

function el(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter(Boolean));
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

// Leaves alone what has not changed, so that text can be selected and copied.
function fill(id, items, empty = "") {
  const fresh = items.length || !empty ? items : [el("li.faint", empty)];
  const parent = byId(id);
  fresh.forEach((item, i) => {
    const old = parent.children[i];
    if (!old) parent.append(item);
    else if (!old.isEqualNode(item)) old.replaceWith(item);
  });
  while (parent.children.length > fresh.length) parent.lastChild.remove();
}

const number = (n) => n.toLocaleString("en", { maximumFractionDigits: 1 });
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const amount = (resource, n) => (resource.split("@")[0] === "memory" ? `${number(n / 2 ** 30)} GiB` : number(n));
const colourOf = (queue) => colours.get(queue) ?? NO_QUEUE;
const swatch = (background) => styled(el("i.swatch"), { background });
const ago = (time) => span(Date.now() / 1000 - time);

function span(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return minutes < 1 ? "<1 min" : `${minutes} min`;
  return minutes < 2880 ? `${number(minutes / 60)} h` : `${Math.floor(minutes / 1440)} days`;
}

const sought = () => byId("filter").value.trim().toLowerCase();

function matcher() {
  const wanted = sought();
  return (...texts) => !wanted || texts.some((text) => text.toLowerCase().includes(wanted));
}

function bar(part, whole, background, mark) {
  const percent = (n) => `${Math.min((100 * n) / (whole || 1), 100)}%`;
  return el(
    "div.bar",
    styled(el("div"), { width: percent(part), background }),
    mark > 0 && styled(el("i.mark"), { left: percent(mark) }),
  );
}

function showTotals() {
  let [total, used, free] = [0, 0, 0];
  for (const [, condition, cards] of state.racks.flatMap(([, nodes]) => nodes)) {
    for (let i = 0; i < cards.length; i += 2) {
      total += 1;
      used += Math.max(cards[i], 0) / 1000;
      if (cards[i] === 0 && (!condition || condition === "reserved")) free += 1;
    }
  }
  const tiles = [
    [`${Math.round((100 * used) / (total || 1))}%`, `of ${count(total, "GPU")} allocated`],
    [number(free), "whole GPUs free"],
    [number(state.jobs.length), "jobs on GPUs"],
    [state.mode === "standby" ? "–" : number(state.waiting.total), "jobs waiting"],
    [number(state.nodes), "nodes"],
  ];
  if (state.mode === "shadow") tiles.push([number(state.stranded), "GPUs stranded"]);
  fill("totals", tiles.map(([value, label]) => el("div", el("b", value), el("span.faint", label))));
}

function showMap(matches) {
  const jobs = state.jobs.map(([name, queue]) => ({ colour: colourOf(queue), found: matches(name, queue) }));
  nodeAt = drawMap(byId("map"), state.racks, jobs, matches, selected);
  const queues = [...new Set(state.jobs.map(([, queue]) => queue))].sort(byName).slice(0, 20);
  const states = new Set(state.racks.flatMap(([, nodes]) => nodes.map((node) => node[1])));
  const down = ["cordoned", "not ready", "booked", "excluded"].filter((each) => states.has(each));
  const keys = [
    ...queues.map((queue) => [swatch(colourOf(queue)), queue || "no queue"]),
    state.racks.length ? [swatch("var(--free)"), "free"] : ["No node has a GPU."],
    HELD.some((held) => states.has(held)) && [el("i.swatch.held"), "held for a job, or a spare"],
    down.length && [el("i.swatch.down"), down.join(", ")],
  ];
  fill("legend", keys.filter(Boolean).map((key) => el("span.faint", ...key)));
}

function queueRow(queue, totals) {
  const colour = queue.leaf ? colourOf(queue.name) : "var(--faint)";
  const amounts = queue.amounts.map(([resource, used, share, guarantee, cap]) => {
    const say = (n) => amount(resource, n ?? 0);
    const limits = `${say(used)}${cap === null ? "" : ` of ${say(cap)}`} ${resource.replace("@", " in ")}`;
    const dues = [guarantee && `guaranteed ${say(guarantee)}`, queue.depth && `share ${say(share)}`];
    return el(
      "div",
      bar(used ?? 0, cap ?? totals.get(resource), colour, queue.depth && share),
      el("div.row.faint", limits, el("span.end", dues.filter(Boolean).join(" · "))),
    );
  });
  const head = el(
    "div.row",
    el("b", queue.leaf && swatch(colour), queue.name),
    !queue.open && el("span.pill.bad", "closed"),
    queue.waiting && el("span.end.faint", `${number(queue.waiting)} waiting`),
  );
  return styled(el("li", head, ...amounts), { marginLeft: `${14 * Math.min(queue.depth, 8)}px` });
}

function waitingRow(job) {
  const facts = [count(job.pods, "pod"), job.gpus && count(job.gpus, "GPU")];
  if (job.queue) facts.push(`number ${job.place} in ${job.queue}`);
  const left = job.start - Date.now() / 1000;
  return el(
    "li",
    el(
      "div.row",
      el("b", swatch(colourOf(job.queue)), job.job),
      el("span.pill.warn", job.reason),
      job.start && el("span.pill.good", left > 0 ? `starts in ${span(left)}` : "due to start"),
      el("span.end.faint", [...facts, `for ${ago(job.since)}`].filter(Boolean).join(" · ")),
    ),
    el("div.faint", job.message),
    job.alike && el("div.faint", el("b", `and ${number(job.alike)} more like it`)),
  );
}

function findingRow({ difference, job, gpus, text }) {
  const pill = el(`span.pill.${difference === "partial" ? "bad" : "good"}`, difference.replace("_", " "));
  const head = el("div.row", el("b", job), pill, el("span.end.faint", count(gpus, "GPU")));
  return el("li", head, el("div.faint", text));
}

function decisionRow({ at, job, pods, node, victims }) {
  const text = victims
    ? el("span.bad", `evicts ${count(pods, "pod")} of ${victims}`)
    : pods === 1 ? `placed on ${node}` : `${count(pods, "pod")} placed`;
  const time = new Date(at * 1000).toLocaleTimeString("en-GB");
  return el("li", el("div.row", el("b", job), el("span.end.faint", time)), el("div.faint", text));
}

function withRest(rows, rest) {
  return rest > 0 ? [...rows, el("li.faint", `and ${number(rest)} more, further back in line`)] : rows;
}

function show() {
  if (!state) return;
  const [matches, shadow] = [matcher(), state.mode === "shadow"];
  const leaves = state.queues.filter((queue) => queue.leaf);
  colours = new Map(leaves.map((queue, i) => [queue.name, COLOURS[i % COLOURS.length]]));
  showTotals();
  showMap(matches);
  const totals = new Map(state.queues[0].amounts.map((row) => [row[0], row[4]]));
  fill("queues", state.queues.map((queue) => queueRow(queue, totals)));
  const idle = state.mode === "standby" && "This replica stands by. The leader knows.";
  const line = found?.text === sought() ? found : state.waiting;
  const jobs = line.jobs.filter((job) => matches(job.job, job.queue));
  const rest = line.jobs.reduce((rest, job) => rest - 1 - job.alike, line.total);
  fill("waiting", withRest(jobs.map(waitingRow), rest), idle || "None.");
  const decisions = state.decisions.filter((each) => matches(each.job, each.node, each.victims));
  fill("decisions", decisions.map(decisionRow), idle || "None.");
  byId("shadow").hidden = !shadow;
  byId("recent").hidden = shadow;
  if (shadow) {
    const findings = state.findings.filter((each) => matches(each.job)).map(findingRow);
    fill("findings", withRest(findings, state.found - state.findings.length), "Nowhere at present.");
  }
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(20000) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

function cardRow([id, model, holders]) {
  const lines = holders.map(([pod, queue, part]) => holderRow(pod, colourOf(queue), `${number(part / 10)}%`));
  return el("li", el("div.faint", `${id} · ${model}`), ...(lines.length ? lines : [holderRow("free", "var(--free)")]));
}

function holderRow(name, colour, amount) {
  return el("div.row", el("span", swatch(colour), name), el("span.end.faint", amount));
}

// Cards without ids are only counted.
function tallyRows(cards) {
  const tally = new Map();
  for (const [, model, [holder]] of cards) {
    const key = `${holder?.[0]} ${model}`;
    tally.set(key, { holder, model, n: (tally.get(key)?.n ?? 0) + 1 });
  }
  return [...tally.values()].map(({ holder, model, n }) =>
    el("li", holderRow(holder?.[0] ?? "free", holder ? colourOf(holder[1]) : "var(--free)", `${n} ${model}`)),
  );
}

async function showNode() {
  const name = selected;
  const node = name && (await get(`api/node?name=${encodeURIComponent(name)}`));
  if (name !== selected) return;
  byId("node").hidden = !node;
  if (!node) return;
  const usage = node.resources.map(([resource, used, total]) => {
    const text = `${amount(resource, used)} of ${amount(resource, total)} ${resource}`;
    return el("div.faint", bar(used, total, "var(--faint)"), text);
  });
  const close = el("button", "Close");
  close.onclick = () => select("");
  fill("node", [
    el("h2", node.name, node.state && el("span.pill.bad", node.state), close),
    ...node.closures.map((line) => el("div.faint", line)),
    ...node.taints.map((taint) => el("div.faint", `tainted ${taint}`)),
    ...usage,
    el("ul", ...node.cards.filter(([id]) => id).map(cardRow), ...tallyRows(node.cards.filter(([id]) => !id))),
  ]);
}

function select(name) {
  selected = name;
  show();
  showNode().catch(() => setMode("disconnected", "bad"));
}

function showTip(event) {
  const node = nodeAt(event.offsetX, event.offsetY);
  byId("tip").hidden = !node;
  byId("map").style.cursor = node ? "pointer" : "";
  if (!node) return;
  const [name, condition, cards] = node;
  const jobs = new Set(cards.filter((job, i) => i % 2 && job >= 0));
  const lines = [...jobs].map((job) => el("div", state.jobs[job][0]));
  fill("tip", [el("b", name, condition && ` (${condition})`), ...lines]);
  styled(byId("tip"), { left: `${event.clientX + 14}px`, top: `${event.clientY + 14}px` });
}

function setMode(text, tone) {
  Object.assign(byId("mode"), { textContent: text, className: `pill ${tone}` });
  document.body.classList.toggle("lost", tone === "bad");
}

async function poll() {
  if (!document.hidden) await refresh().catch(() => setMode("disconnected", "bad"));
  setTimeout(poll, POLL_MS);
}

async function refresh() {
  const fresh = await get("api/state");
  setMode(fresh.mode, MODES[fresh.mode]);
  if (fresh.mode === "loading") return;
  for (const named of [fresh.racks, ...fresh.racks.map(([, nodes]) => nodes)]) {
    named.sort((a, b) => byName(a[0], b[0]));
  }
  state = fresh;
  show();
  await showNode();
  const text = sought();
  if (text) {
    found = { text, ...(await get(`api/waiting?find=${encodeURIComponent(text)}`)) };
    show();
  }
}

byId("filter").oninput = show;
byId("map").onmousemove = showTip;
byId("map").onmouseleave = () => (byId("tip").hidden = true);
byId("map").onclick = (event) => select(nodeAt(event.offsetX, event.offsetY)?.[0] ?? "");
addEventListener("resize", show);
poll();
