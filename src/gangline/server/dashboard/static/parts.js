// Words, links and small pieces that the views share.

import { now } from "./data.js";
import { el } from "./dom.js";

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const DATE = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });
const TONES = {
  good: ["Running", "Succeeded", "Ready", "Open", "Started"],
  warn: ["Waiting", "Starting", "Booked", "Reserved", "Held", "Spare"],
  bad: ["Failed", "Evicted", "Broken", "Missing", "Closed", "NotReady", "Cordoned", "Tainted", "Excluded"],
};

export const byName = new Intl.Collator("en", { numeric: true }).compare;
export const sum = (items, value) => items.reduce((total, each) => total + value(each), 0);
export const number = (n) => NUMBER.format(Math.abs(n) >= 100 ? Math.round(10 * n) / 10 : n);
export const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;
export const amount = (resource, n) => (resource === "memory" ? `${number(n / 2 ** 30)} GiB` : number(n));
export const joined = (items, gap = " · ") => items.filter(Boolean).flatMap((item, i) => (i ? [gap, item] : [item]));
export const ago = (time) => span(now() - time);
export const date = (time) => DATE.format(time * 1000);

export function span(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return minutes < 1 ? `${Math.max(Math.floor(seconds), 0)} s` : `${minutes} min`;
  return minutes < 2880 ? `${Math.round(minutes / 6) / 10} h` : `${Math.floor(minutes / 1440)} days`;
}

export function moment(time) {
  const exact = new Date(time * 1000).toISOString();
  return el("time", { datetime: exact, title: exact }, date(time));
}

export function address(parts, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  return `#/${parts.map(encodeURIComponent).join("/")}${query.size ? `?${query}` : ""}`;
}

export const link = (href, ...text) => el("a", { href }, text);
export const nodeLink = (name) => link(address(["node", name]), name);
export const queueLink = (name) => (name ? link(address(["queue", name]), name) : "another scheduler");
export const rackLink = (rack) => link(address(["nodes"], { rack }), rack || "no rack");

// `key` is namespace/name.
export function jobLink(key) {
  const cut = key.indexOf("/");
  return link(address(["job", key.slice(0, cut), key.slice(cut + 1)]), key);
}

export function pill(text, tone = Object.keys(TONES).find((each) => TONES[each].includes(text)) ?? "faint") {
  return text && el(`span.pill.${tone}`, text);
}

export const swatch = (background) => el("i.swatch", { style: { background } });
export const note = (...text) => el("p.faint", text);
export const loading = () => note("Loading…");
export const heading = (kind, ...title) => el("div.title", el("div.faint", kind), el("h1", title));
export const panel = (id, title, aside, ...body) => el(`section#${id}`, el("h2", title, aside && el("small", aside)), body);
export const list = (items, empty) => (items.length ? el("ul.rows", items) : note(empty));
export const more = (rest, ...where) => rest > 0 && note(`and ${number(rest)} more`, where);
export const columns = (wide, narrow) => el("div.columns", el("div", wide), el("div", narrow));

export function tiles(pairs) {
  const tile = ([value, label]) => el("div", el("b", value), el("span.faint", label));
  return el("div#totals", pairs.filter(Boolean).map(tile));
}

// A few links, of which one is the current view.
export function choices(label, options, chosen) {
  const choice = ([value, text, href]) => el("a", { href, "aria-current": value === chosen && "true" }, text);
  return el("span.choices", { role: "group", "aria-label": label }, options.map(choice));
}

// Each column is [heading, a row's cell], and "number" if it holds one. On a phone each row becomes a block.
export function table(specs, rows) {
  const cell = (row, [title, value, kind = "text"]) => el(`td.${kind}`, { "data-title": title }, value(row));
  return el(
    "table",
    el("thead", el("tr", specs.map(([title, , kind = "text"]) => el(`th.${kind}`, { scope: "col" }, title)))),
    el("tbody", rows.map((row) => el("tr", specs.map((spec) => cell(row, spec))))),
  );
}

// Each part is [amount, class, colour], and each mark is [amount, class].
export function bar(whole, parts, marks = []) {
  const share = (n) => `${Math.min((100 * n) / (whole || 1), 100)}%`;
  const part = ([n, kind, background]) => n > 0 && el(`i.${kind}`, { style: { width: share(n), color: background } });
  const mark = ([n, kind]) => n > 0 && el(`i.mark.${kind}`, { style: { left: share(n) } });
  return el("div.bar", el("div", parts.map(part)), marks.map(mark));
}
