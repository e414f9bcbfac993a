// The tree of queues, and one queue.

import { overTime } from "./chart.js";
import { need } from "./data.js";
import { el } from "./dom.js";
import { jobsPanel } from "./jobs.js";
import { amount, bar, count, heading, joined, loading, note, number, panel, pill, queueLink, sum, swatch, table, tiles } from "./parts.js";

const FIRST_COLOURS = ["#3b82f6", "#14b8a6", "#a855f7", "#f59e0b", "#ec4899", "#84cc16", "#06b6d4", "#f97316", "#6366f1", "#b08968"];
const NO_QUEUE = "#8892a0";
const FIELDS = ["used", "waiting", "quota", "borrowed", "fairShare", "capability"];

// After the first ten, the golden angle keeps each hue far from the last few. Red is left for faults.
export function colours(queues) {
  const colour = (i) => FIRST_COLOURS[i] ?? `hsl(${20 + ((i * 0.618034) % 1) * 310} ${45 + (i % 2) * 30}% ${36 + (i % 3) * 16}%)`;
  const leaves = new Map(queues.filter((queue) => queue.leaf).map((queue, i) => [queue.name, colour(i)]));
  return (name) => leaves.get(name) ?? NO_QUEUE;
}

// All its GPUs together, however they are advertised. A cluster with none is measured in CPUs.
function inAll(queue) {
  const whole = queue.usage.filter((each) => !each.pool);
  const gpus = whole.filter((each) => each.resource.includes("/"));
  const parts = gpus.length ? gpus : whole.filter((each) => each.resource === "cpu");
  const total = (field) => (parts.some((each) => each[field] !== null) ? sum(parts, (each) => each[field] ?? 0) : null);
  return { unit: gpus.length ? "GPU" : "CPU", ...Object.fromEntries(FIELDS.map((field) => [field, total(field)])) };
}

function queueRow(queue, scale, colour, depth) {
  const { unit, used, waiting, quota, borrowed, capability } = inAll(queue);
  const limits = queue.depth > 0 && [quota !== null && `quota ${number(quota)}`, capability !== null && `cap ${number(capability)}`];
  const use = queue.depth ? count(used, unit) : `${number(used)} of ${count(scale, unit)}`;
  return el(
    "li",
    el(
      "div.row",
      { style: { paddingLeft: `${12 * Math.min(depth, 6)}px` } },
      el("b", queue.leaf && swatch(colour), queueLink(queue.name)),
      queue.state !== "Open" && pill(queue.state),
      queue.waitingJobs > 0 && el("span.end.warn.small", `${count(queue.waitingJobs, "job")} waiting`),
    ),
    bar(scale, [[used, "solid", colour], [waiting, "hatched", colour]], queue.depth ? [[quota, "quota"], [capability, "cap"]] : []),
    el("div.row.faint", use, borrowed > 0 && `, ${number(borrowed)} borrowed`, el("span.end", joined(limits || []))),
    queue.problem && el("div.bad.small", queue.problem),
  );
}

// Every bar starts at the same edge, and its whole length is the cluster. `gpus` is its size, if known.
export function queueBars(queues, shown = queues, gpus = 0) {
  const [root, colourOf] = [inAll(queues[0]), colours(queues)];
  const scale = Math.max(gpus || root.quota, root.used);
  const key = (kind, text) => el("span", el(`i.key.${kind}`), text);
  return [
    el("div.legend.faint", key("solid", "in use"), key("hatched", "waiting"), key("quota", "quota"), key("cap", "cap")),
    el("ul#queues", shown.map((queue) => queueRow(queue, scale, colourOf(queue.name), queue.depth - shown[0].depth))),
  ];
}

function usageTable(rows, first) {
  const cell = (field) => ([, each]) => (each[field] === null ? "" : amount(each.resource, each[field]));
  const titles = ["In use", "Waiting", "Quota", "Borrowed", "Fair share", "Cap"];
  const what = ([, each]) => (each.pool ? el("span.inset", each.pool) : each.resource);
  return table([...first, ["Resource or model", what, "short"], ...FIELDS.map((field, i) => [titles[i], cell(field), "number"])], rows);
}

export function queuesView() {
  const queues = need("queues");
  if (!queues) return [heading("", "Queues"), loading()];
  const rows = queues.flatMap((queue) => queue.usage.map((each) => [queue, each]));
  const name = ([queue, each]) =>
    each === queue.usage[0] &&
    el("b", { style: { paddingLeft: `${12 * Math.min(queue.depth, 6)}px` } }, queueLink(queue.name), " ", queue.state !== "Open" && pill(queue.state));
  return [heading("", "Queues"), panel("usage", "Quota and use", "each with the queues below it", usageTable(rows, [["Queue", name]]))];
}

export function queueView({ path, query }) {
  const [name = "", queues] = [path[1], need("queues")];
  const at = queues?.findIndex((each) => each.name === name);
  if (!queues) return [heading("Queue", name), loading()];
  if (at < 0) return [heading("Queue", name), note("There is no such queue now."), overTime(path, query, name)];
  const queue = queues[at];
  const end = queues.findIndex((each, i) => i > at && each.depth <= queue.depth);
  const { unit, used, waiting, quota, borrowed } = inAll(queue);
  return [
    heading(["Queue", queue.parent && [" under ", queueLink(queue.parent)]], name, pill(queue.state)),
    queue.problem && el("p.bad", queue.problem),
    tiles([
      [number(used), `${unit}s in use`],
      quota !== null && [number(quota), queue.depth ? "quota" : `usable ${unit}s`],
      borrowed !== null && [number(borrowed), "borrowed"],
      [number(waiting), `${unit}s asked for`],
      [number(queue.runningJobs), "jobs running"],
      [number(queue.waitingJobs), "jobs waiting"],
    ]),
    overTime(path, query, name),
    panel("usage", "Quota and use", `weight ${queue.weight}`, usageTable(queue.usage.map((each) => [queue, each]), [])),
    !queue.leaf && panel("below", "Queues below it", null, queueBars(queues, queues.slice(at, end < 0 ? undefined : end))),
    jobsPanel(path, query, name === "root" ? null : name),
  ];
}
