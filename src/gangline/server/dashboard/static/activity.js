// What was placed, evicted and refused.

import { need } from "./data.js";
import { el } from "./dom.js";
import { address, choices, count, heading, jobLink, list, loading, moment, nodeLink, note, panel } from "./parts.js";

const KINDS = [[null, "All"], ["Placed", "Placed"], ["Evicted", "Evicted"], ["Refused", "Refused"]];

export function decisionRow({ at, event, job, pods, node, victims, why }) {
  const forJob = victims !== job && [" for ", jobLink(job)];
  const text = {
    Placed: () => (pods === 1 ? ["placed on ", nodeLink(node)] : `${count(pods, "pod")} placed`),
    Evicted: () => [el("span.bad", `${count(pods, "pod")} evicted`), forJob, `: ${why}`],
    BindRefused: () => [el("span.warn", "not placed"), `: ${why}`],
    EvictionRefused: () => [el("span.warn", "eviction", forJob, " refused"), `: ${why}`],
  }[event]();
  return el("li", el("div.row", el("b", jobLink(victims || job)), el("span.end.faint", moment(at))), el("div.faint", text));
}

export function decisions(kind = null, most = Infinity) {
  const answer = need("activity");
  if (!answer) return loading();
  const rows = answer.decisions.filter((each) => each.event.endsWith(kind ?? "")).slice(0, most);
  return [
    el("div#decisions", list(rows.map(decisionRow), "None.")),
    answer.problem && note(`${answer.problem} This is only what this replica has done since it started.`),
  ];
}

export function activityView({ query }) {
  const kinds = KINDS.map(([value, text]) => [value, text, address(["activity"], { kind: value })]);
  return [
    heading("", "Activity"),
    panel(
      "recent", "The latest 100 of each kind", choices("Kind", kinds, query.get("kind")),
      decisions(query.get("kind")),
      note("A job's own view has its whole timeline. The search finds jobs that have ended, too."),
    ),
  ];
}
