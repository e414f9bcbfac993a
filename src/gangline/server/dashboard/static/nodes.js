// The pools and racks, and one node.

import { need } from "./data.js";
import { el } from "./dom.js";
import {
  address, ago, amount, bar, byName, columns, count, heading, jobLink, joined, link, list, loading, moment, more,
  nodeLink, note, number, panel, percent, pill, queueLink, rackLink, table, tiles,
} from "./parts.js";

const PARTS = [["In use", "used"], ["Free", "free"], ["Held", "held"], ["Stranded", "stranded"], ["Unusable", "unusable"]];
const OPEN = ["Ready", "Reserved", "Held", "Spare"];
const NO_POOL = "no GPU model";

const keyOf = ([namespace, , name]) => `${namespace}/${name}`;
const poolLink = (pool) => link(address(["nodes"], { pool }), pool || NO_POOL);
const statePill = (state) => pill(state, state === "Deleted" ? "bad" : undefined);

function gpuColumns() {
  const picture = ({ gpus }) =>
    gpus.total > 0 && bar(gpus.total, [[gpus.used, "solid"], [gpus.held, "hatched"], [gpus.stranded, "hatched", "var(--warn)"], [gpus.unusable, "solid", "var(--bad)"]]);
  const part = ([title, name]) => [title, ({ gpus }) => gpus[name] > 0 && number(gpus[name]), "number"];
  return [["", picture, "picture"], ["GPUs", ({ gpus }) => number(gpus.total), "number"], ...PARTS.map(part)];
}

export function rackTable(rows) {
  const name = ({ pool, rack }) =>
    rack === null ? el("b", poolLink(pool)) : el("span.inset", link(address(["nodes"], { pool, rack }), rack || "no rack"));
  const nodes = [
    ["Nodes", (row) => number(row.nodes), "number"],
    ["Wholly free", (row) => row.freeNodes > 0 && number(row.freeNodes), "number"],
    ["With a fault", (row) => row.badNodes > 0 && el("span.bad", number(row.badNodes)), "number"],
  ];
  return table([[rows.some((row) => row.rack !== null) ? "Model and rack" : "Model", name, "short"], ...gpuColumns(), ...nodes], rows);
}

// `cards` names the cards to point out on each node.
export function nodeTable(nodes, cards = new Map()) {
  const notes = (node) => [...(cards.get(node.name) ?? []).map((id) => `has card ${id}`), ...node.problems].join("; ");
  const specs = [
    ["Node", (node) => el("b", nodeLink(node.name)), "short"],
    ["State", (node) => statePill(node.state), "short"],
    ["Rack", (node) => node.rack && rackLink(node.rack), "short"],
    ["Model", (node) => node.pool, "short"],
    ...gpuColumns(),
  ];
  return table(nodes.some(notes) ? [...specs, ["Notes", notes, "long"]] : specs, nodes);
}

function windowRow({ name, start, end, use, nodes }) {
  const times = el("span.end.faint", moment(start), end ? [" to ", moment(end)] : " on");
  return el("li", el("div.row", el("b", name), times), el("div.faint", `${use} · ${count(nodes, "node")}`));
}

export function nodesView({ query }) {
  const [pool, rack] = [query.get("pool"), query.get("rack")];
  const found = need("nodes", { pool, rack });
  const chosen = joined([pool !== null && (pool || NO_POOL), rack !== null && (rack || "no rack")]);
  const title = chosen.length ? heading(link("#/nodes", "Nodes"), chosen) : heading("", "Nodes");
  if (!found) return [title, loading()];
  const racks = found.racks.toSorted((a, b) => byName(a.pool, b.pool) || (b.rack === null) - (a.rack === null) || byName(a.rack, b.rack));
  const faulty = (node) => node.gpus.unusable > 0 || ![...OPEN, "Booked"].includes(node.state);
  const nodes = found.nodes.toSorted((a, b) => faulty(b) - faulty(a) || byName(a.name, b.name));
  return [
    title,
    rack === null && panel("racks", "Models and racks", null, rackTable(racks)),
    found.windows.length > 0 && panel("windows", "Windows", null, list(found.windows.map(windowRow))),
    panel("nodes", count(found.total, "node"), "those with a fault first", nodeTable(nodes), more(found.total - nodes.length, ". Choose a rack, or search.")),
  ];
}

const gauge = (text, used, total) => el("div.gauge.faint", bar(total, [[used, "solid"]]), text);

function holderRow({ pod, job, queue }, text) {
  return el("div.row", el("span", jobLink(keyOf(job)), pod !== job[2] && el("small", ` ${pod}`)), el("span.end.faint", joined([text, queueLink(queue)])));
}

function cardRow({ id, model, used, problem, holders, shares }, idle) {
  const { memoryMiB: memory, cores, slots } = shares;
  const state = problem ? pill("unusable", "bad") : !holders.length ? idle : used >= 1 ? pill("full") : pill(`${percent(used, 1)} taken`);
  return el(
    "li",
    el("div.row", el("b", id), el("span.faint", model), el("span.end", state)),
    problem && el("div.bad.small", problem),
    slots &&
      el(
        "div.gauges",
        memory[1] > 0 && gauge(`${percent(...memory)} of memory`, ...memory),
        cores[1] > 0 && gauge(`${percent(...cores)} of cores`, ...cores),
        gauge(`${slots[0]} of ${slots[1]} slots`, ...slots),
      ),
    holders.map((holder) => holderRow(holder)),
  );
}

// Cards without ids are only counted.
function tallyRows(cards, idle) {
  const groups = Map.groupBy(cards, ({ model, holders: [holder] }) => JSON.stringify([model, holder?.job, holder?.pod]));
  return [...groups.values()].map(({ length, 0: { model, holders: [holder] } }) =>
    el("li", holder ? holderRow(holder, `${length} ${model}`) : el("div.row", idle(), el("span.end.faint", `${length} ${model}`))),
  );
}

export function nodeView({ path: [, name = ""] }) {
  const found = need("node", { name });
  if (!found) return [heading("Node", name), found === null ? note("There is no such node.") : loading()];
  const { node, pods, windows } = found;
  const { gpus } = node;
  const closed = !OPEN.includes(node.state);
  // The rows say how many idle cards are held or stranded, but not which.
  const kinds = PARTS.slice(1, 4).filter(([, part]) => gpus[part] > 0).map(([, part]) => part);
  const idle = () => (kinds.length ? pill(kinds.join(" or "), kinds.join() === "free" ? "good" : "warn") : pill("unusable", "bad"));
  const cards = [...node.cards.filter((card) => card.id).map((card) => cardRow(card, idle())), ...tallyRows(node.cards.filter((card) => !card.id), idle)];
  const use = (resource, [used, total]) => total > 0 && gauge(`${amount(resource, used)} of ${amount(resource, total)} ${resource}`, used, total);
  const podRow = (pod) => el("li", holderRow({ ...pod, pod: pod.pod.split("/")[1] }, `${count(pod.gpus, "GPU")} · ${ago(pod.started)}`));
  return el(
    "div#node",
    heading(joined(["Node", node.pool && poolLink(node.pool), node.rack && rackLink(node.rack)]), name, statePill(node.state)),
    node.problems.map((text) => el(closed ? "p.bad" : "p.warn", text)),
    tiles([[number(gpus.total), "GPUs"], ...PARTS.map(([title, part], i) => (i < 2 || gpus[part] > 0) && [number(gpus[part]), title.toLowerCase()])]),
    columns(
      panel("cards", "Cards", null, list(cards, "It has none.")),
      [
        panel("resources", "CPUs and memory", null, use("cpu", node.cpus), use("memory", node.memory)),
        node.taints.length > 0 && panel("taints", "Taints", null, list(node.taints.map((taint) => el("li", taint)))),
        windows.length > 0 && panel("windows", "Windows", null, list(windows.map(windowRow))),
        panel("pods", count(pods.length, "pod"), null, list(pods.map(podRow), "None.")),
      ],
    ),
  );
}
