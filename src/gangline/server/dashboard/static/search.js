// What a search finds.

import { need } from "./data.js";
import { el } from "./dom.js";
import { jobTable } from "./jobs.js";
import { nodeTable } from "./nodes.js";
import { count, heading, jobLink, list, loading, moment, more, note, panel, queueLink } from "./parts.js";

function endedRow({ job, queue, ended }) {
  return el("li", el("div.row", el("b", jobLink(job)), el("span.end.faint", `${queue} · ended `, moment(ended))));
}

export function searchView({ query }) {
  const q = (query.get("q") ?? "").trim();
  const title = heading("Search", q);
  if (!q) return title;
  const [found, past] = [need("search", { q }), need("ended", { q })];
  if (!found) return [title, loading()];
  const { jobs, queues, nodes, nodeCount, cards } = found;
  const ended = past?.jobs ?? [];
  const named = (names) => names.some((name) => name === q.toLowerCase());
  // Whatever has exactly this name comes first, where a phone shows it.
  const panels = [
    [named(jobs.jobs.map((job) => job.name)), jobs.total > 0 && panel("jobs", count(jobs.total, "job"), "by their names, or their pods'", jobTable(jobs))],
    [named(queues), queues.length > 0 && panel("found-queues", count(queues.length, "queue"), null, el("div.chips", queues.map(queueLink)))],
    [
      named(nodes.map((node) => node.name)),
      nodeCount > 0 && panel("nodes", count(nodeCount, "node"), "by their names, racks or cards", nodeTable(nodes, new Map(Object.entries(cards))), more(nodeCount - nodes.length)),
    ],
    [false, ended.length > 0 && panel("ended", "Jobs that have ended", null, list(ended.map(endedRow)))],
  ];
  const shown = panels.sort((a, b) => b[0] - a[0]).map(([, each]) => each).filter(Boolean);
  return [title, shown.length ? shown : note("No job, pod, queue, node, rack or card has that in its name."), past?.problem && note(past.problem)];
}
