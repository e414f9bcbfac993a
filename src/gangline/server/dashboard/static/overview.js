// The first page.

import { decisions } from "./activity.js";
import { overTime } from "./chart.js";
import { need } from "./data.js";
import { el } from "./dom.js";
import { startsIn } from "./jobs.js";
import { HELD, mapOf } from "./map.js";
import { rackTable } from "./nodes.js";
import {
  ago, byName, columns, count, jobLink, joined, link, list, loading, more, note, number, panel, percent, pill,
  queueLink, sum, swatch, tiles,
} from "./parts.js";
import { colours, queueBars } from "./queues.js";

const QUEUES_IN_LEGEND = 16;
const WAITING_SHOWN = 12;
const DECISIONS_SHOWN = 6;

function totals({ gpus, jobs, nodes, waiting, mode, stranded }) {
  return tiles([
    [percent(gpus.used, gpus.total), `of ${count(gpus.total, "GPU")} allocated`],
    [number(gpus.freeWhole), "whole GPUs free"],
    gpus.unusable > 0 && [el("span.bad", number(gpus.unusable)), "idle GPUs unusable"],
    gpus.held > 0 && [number(gpus.held), "idle GPUs held"],
    (gpus.stranded > 0 || mode === "shadow") && [number(stranded ?? gpus.stranded), "GPUs stranded"],
    gpus.onDeletedNodes > 0 && [el("span.bad", number(gpus.onDeletedNodes)), "more held on deleted nodes"],
    [number(jobs.length), "jobs on GPUs"],
    [number(waiting.total), "jobs waiting"],
    [number(nodes), "nodes"],
  ]);
}

function legend(state, colourOf) {
  const held = new Map(state.queues.map((queue) => [queue.name, queue.usage[0]?.used ?? 0]));
  const queues = [...new Set(state.jobs.map(([, queue]) => queue))].sort((a, b) => (held.get(b) ?? 0) - (held.get(a) ?? 0));
  const states = new Set(state.racks.flatMap(([, nodes]) => nodes.map((node) => node[1])));
  const down = [...states].filter((each) => each && !HELD.includes(each)).sort();
  const keys = [
    ...queues.slice(0, QUEUES_IN_LEGEND).sort(byName).map((queue) => [swatch(colourOf(queue)), queueLink(queue)]),
    queues.length > QUEUES_IN_LEGEND && `and ${count(queues.length - QUEUES_IN_LEGEND, "smaller queue")}`,
    [swatch("var(--free)"), "free"],
    state.gpus.unusable > 0 && [swatch("var(--unusable)"), "unusable"],
    HELD.some((each) => states.has(each)) && [el("i.swatch.held"), "held for a job, or a spare"],
    down.length > 0 && [el("i.swatch.down"), down.join(", ")],
  ];
  return el("div#legend.legend.faint", keys.filter(Boolean).map((key) => el("span", key)));
}

function waitingRow(job, colourOf) {
  const place = job.queue && [job.place ? `number ${number(job.place)} in ` : "in ", queueLink(job.queue)];
  const facts = [count(job.pods, "pod"), job.gpus > 0 && count(job.gpus, "GPU"), place, `for ${ago(job.since)}`];
  const refused = job.refusedEviction;
  return el(
    "li",
    el("div.row", el("b", swatch(colourOf(job.queue)), jobLink(job.job)), pill(job.reason, "warn"), startsIn(job.start), el("span.end.faint", joined(facts))),
    el("div.faint", job.message),
    refused && el("div.warn.small", "The eviction of ", jobLink(refused.job), ` was refused: ${refused.why}`),
    job.alike > 0 && el("div.faint", el("b", `and ${number(job.alike)} more like it`)),
  );
}

function waitingPanel({ waiting: { jobs, total }, mode }, colourOf) {
  const shown = jobs.slice(0, WAITING_SHOWN);
  return panel(
    "waiting", "Waiting", mode === "standby" ? "only the leader knows why" : "open a job to see what would make it run",
    list(shown.map((job) => waitingRow(job, colourOf)), "None."),
    more(total - sum(shown, (job) => 1 + job.alike), ", ", link("#/jobs?state=Waiting", "further back in line")),
  );
}

function findingsPanel({ findings, found }) {
  const row = ({ difference, job, gpus, text }) => {
    const kind = pill(difference.replace("_", " "), difference === "partial" ? "bad" : "good");
    return el("li", el("div.row", el("b", jobLink(job)), kind, el("span.end.faint", count(gpus, "GPU"))), el("div.faint", text));
  };
  return panel("findings", "Where Gangline would differ", null, list(findings.map(row), "Nowhere at present."), more(found - findings.length));
}

export function overview({ query }) {
  const state = need("state");
  if (!state?.racks) return loading();
  const colourOf = colours(state.queues);
  const sizes = new Map(state.pools.map(({ pool, gpus }) => [pool, gpus.total]));
  const map = state.racks.length ? [legend(state, colourOf), mapOf(state, colourOf)] : note("No node has a GPU.");
  return [
    el("h1.unseen", "Overview"),
    totals(state),
    columns(
      [
        panel("gpus", "GPUs", ["by rack, node and card; or ", link("#/nodes", "as a list")], map),
        state.findings && findingsPanel(state),
        waitingPanel(state, colourOf),
      ],
      [
        panel("tree", "Queues", link("#/queues", "by model"), queueBars(state.queues, state.queues, state.gpus.total + state.gpus.onDeletedNodes)),
        panel("recent", "Activity", link("#/activity", "all"), decisions(null, DECISIONS_SHOWN)),
      ],
    ),
    overTime([], query, null, sizes),
    state.pools.length > 1 && panel("pools", "GPU models", null, rackTable(state.pools)),
  ];
}
