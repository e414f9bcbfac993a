// Use and waiting over time, with one chart for each GPU model.

import { need } from "./data.js";
import { el } from "./dom.js";
import { address, choices, count, date, loading, note, number, panel, span, sum } from "./parts.js";

const SPANS = [["1", "1 h"], ["6", "6 h"], ["24", "24 h"], ["168", "7 days"], ["720", "30 days"]];
const TALL = 100;

function plot(kind, values, top, { since, until, gaps }, say) {
  const step = (until - since) / values.length;
  const line = values.map((value, i) => `V${(TALL * (1 - value / top)).toFixed(1)}H${i + 1}`).join("");
  const x = (time) => Math.max((time - since) / step, 0);
  const band = (name, from, to, text) => el(`rect.${name}`, { x: from, width: to - from, height: TALL }, el("title", text));
  const about = `mean ${say(sum(values, (v) => v) / values.length)}, peak ${say(Math.max(...values))}`;
  return el(
    `div.plot.${kind}`,
    el("div.row.faint", kind === "used" ? "GPUs in use" : "Jobs waiting", el("span.end", about)),
    el(
      "svg",
      { viewBox: `0 0 ${values.length} ${TALL}`, preserveAspectRatio: "none", role: "img", "aria-label": about },
      el("path", { d: `M0 ${TALL}${line}V${TALL}` }),
      values.map((value, i) => band("step", i, i + 1, `${date(since + i * step)}: ${say(value)}`)),
      gaps.map(([from, to]) => band("gap", x(from), x(to), "Nothing was recorded")),
    ),
    el("span.top.faint", number(top)),
  );
}

// `sizes` has the GPUs of each model, which is the top of its chart where it is given.
function charts(series, sizes) {
  const { used, waiting } = series;
  const models = [...new Set([...Object.keys(used), ...Object.keys(waiting)])].filter(Boolean).sort();
  const any = [...Object.values(used), ...Object.values(waiting)][0];
  if (!any) return note("Nothing ran or waited in this time.");
  const of = (lists, names) => any.map((_, i) => sum(names, (name) => (Object.hasOwn(lists, name) ? lists[name][i] : 0)));
  const rounded = (n) => number(Math.round(10 * n) / 10);
  const figure = (title, names, size) => {
    const [gpus, jobs] = [of(used, names), of(waiting, names)];
    return el(
      "figure",
      el("figcaption", title),
      plot("used", gpus, Math.ceil(Math.max(...gpus, size || 1)), series, rounded),
      plot("waiting", jobs, Math.ceil(Math.max(...jobs, 1)), series, rounded),
      el("div.row.faint", date(series.since), el("span.end", date(series.until))),
    );
  };
  const all = figure(models.length === 1 ? models[0] : "All models", ["", ...models], sum([...sizes.values()], (n) => n));
  const each = models.length > 1 ? models.map((model) => figure(model, [model], sizes.get(model))) : [];
  return [
    el("div.charts", all, each),
    note(
      `Each step is the mean of ${span((series.until - series.since) / any.length)}.`,
      each.length > 0 && " A job waits for the model that it must have, or that it then ran on.",
    ),
    series.gaps.length > 0 && note(`Nothing was recorded in ${count(series.gaps.length, "grey span")}.`),
  ];
}

export function overTime(path, query, queue, sizes = new Map()) {
  const hours = SPANS.some(([value]) => value === query.get("hours")) ? query.get("hours") : "24";
  const answer = need("series", { hours, queue });
  const spans = SPANS.map(([value, text]) => [value, text, address(path, { hours: value })]);
  const body = !answer ? loading() : answer.problem ? note(answer.problem) : charts(answer.series, sizes);
  return panel("series", "Over time", choices("Span of time", spans, hours), body);
}
