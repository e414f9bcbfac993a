// The list of jobs, and one job.

import { decisionRow } from "./activity.js";
import { need, now, source } from "./data.js";
import { el } from "./dom.js";
import {
  address, ago, byName, choices, columns, count, heading, jobLink, joined, link, list, loading, moment, more,
  nodeLink, note, number, panel, pill, queueLink, rackLink, span, table, tiles,
} from "./parts.js";

const STATES = [[null, "All"], ["Waiting", "Waiting"], ["Running", "Running"]];
const RACKS_NAMED = 4;

const keyOf = (job) => `${job.namespace}/${job.name}`;
export const startsIn = (start) => start && pill(start > now() ? `starts in ${span(start - now())}` : "due to start", "good");

function whereOrWhy(job) {
  const few = (names, linkTo, noun) => (names.length > RACKS_NAMED ? count(names.length, noun) : joined(names.map(linkTo), ", "));
  return [
    job.nodes.length > 0 && el("div", few(job.nodes, nodeLink, "node"), job.racks.length > 0 && [" in ", few(job.racks, rackLink, "rack")]),
    job.reason && el("div", pill(job.reason, "warn"), " ", startsIn(job.expectedStart), " ", el("span.faint", job.message)),
  ];
}

export function jobTable({ jobs, total }) {
  if (!jobs.length) return note("None.");
  const both = (running, waiting) => [(running > 0 || !waiting) && number(running), waiting > 0 && el("span.warn", ` +${number(waiting)}`)];
  const specs = [
    ["Job", (job) => [el("b", jobLink(keyOf(job))), " ", el("small", job.kind)]],
    ["State", (job) => [pill(job.state), job.place && el("small", ` no. ${number(job.place)}`)], "short"],
    ["Queue", (job) => queueLink(job.queue), "short"],
    ["Pods", (job) => both(job.runningPods, job.waitingPods), "number"],
    ["GPUs", (job) => both(job.gpus, job.waitingGpus), "number"],
    ["Age", (job) => ago(job.created), "number"],
    ["Where, or why it waits", whereOrWhy, "long"],
  ];
  return [table(specs, jobs), more(total - jobs.length, ". The search finds any of them.")];
}

export function jobsPanel(path, query, queue) {
  const state = query.get("state");
  const found = need("jobs", { queue, state });
  const states = STATES.map(([value, text]) => [value, text, address(path, { state: value, hours: query.get("hours") })]);
  return panel("jobs", found ? count(found.total, "job") : "Jobs", choices("State", states, state), found ? jobTable(found) : loading());
}

export const jobsView = ({ query }) => [heading("", "Jobs"), jobsPanel(["jobs"], query)];

function summary(job) {
  return tiles([
    [queueLink(job.queue), `queue, at priority ${number(job.priority)}`],
    job.runningPods > 0 && [number(job.gpus), joined(["GPUs held", ...job.models]).join("")],
    job.runningPods > 0 && [number(job.runningPods), "pods running"],
    job.started && [ago(job.started), "running"],
    job.expectedEnd && [span(job.expectedEnd - now()), "until it should end"],
    job.waitingGpus > 0 && [number(job.waitingGpus), "GPUs asked for"],
    job.waitingPods > 0 && [number(job.waitingPods), "pods waiting"],
    job.place && [number(job.place), "place in line"],
    !job.started && [ago(job.created), "since it was submitted"],
  ]);
}

function suggestion({ text, evictions }) {
  return el("li", text, evictions > 0 && el("span.bad", ` (evicts ${count(evictions, "pod")})`));
}

function remedies(job) {
  // The reason is in the address so that a new one is explained at once.
  const { data: answer, made } = source("explain", { namespace: job.namespace, name: `${job.kind}/${job.name}`, reason: job.reason });
  if (!answer) return note("The scheduler is trying changes on a copy of the cluster…");
  if (answer.problem) return note(answer.problem);
  const lines = (title, items) => items.length > 0 && [el("h3", title), el("ul.plain", items.map((item) => el("li", item)))];
  const start = answer.expectedStart && Date.parse(answer.expectedStart) / 1000;
  const steps = answer.funnels.flatMap(({ pod, steps }) => steps.map((step) => `For ${pod}: ${count(step.nodes, "node")} ${step.text}`));
  return [
    answer.suggestions.length > 0
      ? [note("Any one of these. Each was tried on a copy of the cluster."), el("ol", answer.suggestions.map(suggestion))]
      : note("None of the changes that the scheduler tried would start it."),
    start && el("p", "If nothing changes, it should start by ", moment(start), "."),
    lines("What rules nodes out", steps),
    lines("Reclaim and preemption", [...answer.reclaim, ...answer.preempt, ...answer.pastUse]),
    lines("In the way", (answer.inTheWay?.pods ?? []).slice(0, 20).map((each) => [each.pod, " on ", nodeLink(each.node)])),
    lines(`Ahead of it: ${number(answer.aheadCount)}`, answer.ahead.map((each) => [jobLink(each.job), " in ", queueLink(each.queue)])),
    lines("Notes", answer.notes),
    note(`Worked out ${span(Date.now() / 1000 - made)} ago.`),
  ];
}

function placement(job) {
  const racks = Object.entries(job.nodesByRack).sort(([a], [b]) => byName(a, b));
  const rack = ([name, nodes]) =>
    el("li", el("div.row", el("b", rackLink(name)), el("span.end.faint", count(nodes.length, "node"))), el("div.chips", nodes.sort(byName).map(nodeLink)));
  const about = joined([count(job.nodes.length, "node"), job.racks.length > 0 && count(job.racks.length, "rack")], " in ");
  return racks.length > 0 && panel("placement", "Nodes and racks", about, list(racks.map(rack)));
}

function pods(job) {
  const specs = [
    ["Pod", (pod) => pod.name],
    ["State", (pod) => pill(pod.state), "short"],
    ["Node", (pod) => pod.node && nodeLink(pod.node), "short"],
    ["GPUs", (pod) => number(pod.gpus), "number"],
    ...(job.pods.some((pod) => pod.devices.length) ? [["Cards", (pod) => pod.devices.join(", "), "long"]] : []),
  ];
  const all = el("details", el("summary", count(job.podCount, "pod")), table(specs, job.pods), more(job.podCount - job.pods.length));
  return job.podCount > 0 && el("section#pods", all);
}

function stepRow({ at, event, reason, message, beneficiary, pods, nodes, nodeCount }) {
  const where = pods > 0 && [count(pods, "pod"), " on ", joined(nodes.map(nodeLink), ", "), nodeCount > nodes.length && ` and ${number(nodeCount - nodes.length)} more`];
  return el(
    `li.${event.toLowerCase()}`,
    el("div.row", el("b", event, beneficiary && [" for ", jobLink(beneficiary)]), pill(reason, "faint"), el("span.end.faint", moment(at))),
    message && el("div.faint", message),
    where && el("div.faint", where),
  );
}

function timeline(past) {
  if (!past) return loading();
  const life = (each) => [
    el("h3", `${each.kind} in queue ${each.queue}`, " ", pill(each.state)),
    note(joined([count(each.gpuHours, "GPU-hour"), each.lostGpuHours >= 0.005 && `${number(each.lostGpuHours)} lost to evictions`])),
    el("ol.timeline", each.steps.toReversed().map(stepRow)),
    more(each.earlier, ", which ", el("code", "gangline history"), " lists."),
  ];
  return past.lives?.length ? past.lives.toReversed().map(life) : note(past.problem ?? "The history has nothing on it.");
}

function present(job, namesakes) {
  const why = job.reason ? [el("p", pill(job.reason, "warn"), " ", startsIn(job.expectedStart)), el("p", job.message)] : note("It has not been tried yet, or this replica is not the leader.");
  const waits = job.reason || job.state === "Waiting";
  return [
    namesakes && el("h2.namesake", `${job.kind} in `, queueLink(job.queue), pill(job.state)),
    namesakes && summary(job),
    waits && panel("why", job.runningPods ? "Why some pods wait" : "Why it waits", null, why),
    job.reason && panel("remedies", "What would make it run", null, remedies(job)),
    placement(job),
    pods(job),
  ];
}

export function jobView({ path: [, namespace = "", name = ""] }) {
  const found = need("job", { namespace, name });
  if (!found) return [heading("Job", `${namespace}/${name}`), loading()];
  const [first] = found.jobs;
  const past = need("timeline", { namespace, name: first?.name ?? name, alias: first?.scheduledAs.split("/")[1] });
  const history = panel("timeline", "Timeline", "newest first", timeline(past));
  const refusals = found.decisions.length > 0 && panel("refusals", "Refused by the API server", null, list(found.decisions.map(decisionRow)));
  if (!first) {
    const search = link(address(["search"], { q: name }), "Search for the name");
    return [heading("Job", `${namespace}/${name}`), note("The cluster has no such job now. ", search, "."), history];
  }
  const alone = found.jobs.length === 1;
  return [
    heading(alone ? first.kind : "Jobs", keyOf(first), alone && pill(first.state)),
    alone && summary(first),
    columns([refusals, found.jobs.map((job) => present(job, !alone))], history),
  ];
}
