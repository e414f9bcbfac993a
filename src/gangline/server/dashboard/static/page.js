// Chooses the view by the address, and says when what it shows is not current.

import { activityView } from "./activity.js";
import { drawing, follow, inUse, source } from "./data.js";
import { byId, el, update } from "./dom.js";
import { jobsView, jobView } from "./jobs.js";
import { paintMap } from "./map.js";
import { nodesView, nodeView } from "./nodes.js";
import { overview } from "./overview.js";
import { address, heading, span } from "./parts.js";
import { queuesView, queueView } from "./queues.js";
import { searchView } from "./search.js";

const VIEWS = new Map(Object.entries({
  "": overview, jobs: jobsView, job: jobView, queues: queuesView, queue: queueView,
  nodes: nodesView, node: nodeView, activity: activityView, search: searchView,
}));
const MODES = { scheduling: "good", shadow: "warn", standby: "faint", loading: "warn" };
const TYPING_MS = 250;
const PROBLEMS_SHOWN = 6;

const [view, filter] = [byId("view"), byId("filter")];
let shownPath = null;
let typing = 0;

function here() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const decoded = (part) => new URLSearchParams(`p=${part.replace(/[+&]/g, encodeURIComponent)}`).get("p"); // it never throws
  return { path: path.split("/").map(decoded), query: new URLSearchParams(query) };
}

const secondsSince = (time) => Date.now() / 1000 - time;

// The pill's text and tone, a headline, and the causes.
function standing({ data, error, made }) {
  if (error) {
    const age = data && span(secondsSince(made) + (data.staleSeconds ?? 0));
    return ["disconnected", "bad", `The scheduler does not answer.${age ? ` What you see is ${age} old.` : ""}`, [error]];
  }
  if (!data) return ["connecting", "faint", "", []];
  if (data.staleSeconds !== null) {
    return ["out of date", "bad", `What you see is ${span(data.staleSeconds)} old.`, data.problems];
  }
  const headline = {
    loading: "The scheduler has not loaded the cluster, and schedules nothing meanwhile.",
    standby: "This replica stands by. It follows the cluster, but only the leader knows why jobs wait.",
  }[data.mode];
  return [data.mode, MODES[data.mode], headline ?? "", data.problems];
}

function showStanding(status) {
  const [text, tone, headline, causes] = standing(status);
  const failed = tone === "bad" ? [] : inUse().filter((each) => each.error).map((each) => `Cannot read ${each.route}: ${each.error}`);
  const lines = [...causes, ...failed];
  const item = (line) => el("li", line);
  const rest = lines.length > PROBLEMS_SHOWN && el("details", el("summary", `${lines.length - PROBLEMS_SHOWN} more`), el("ul", lines.slice(PROBLEMS_SHOWN).map(item)));
  update(byId("mode"), [new Text(text)]);
  byId("mode").className = `pill ${tone}`;
  update(byId("notice"), [el("div", el("b", headline), el("ul", lines.slice(0, PROBLEMS_SHOWN).map(item)), rest)]);
  Object.assign(byId("notice"), { hidden: !headline && !lines.length, className: failed.length ? "bad" : tone });
  document.body.classList.toggle("lost", tone === "bad");
  const oldest = Math.min(...inUse().map((each) => (["series", "explain"].includes(each.route) ? Infinity : each.made ?? Infinity)));
  const old = tone !== "bad" && secondsSince(oldest) >= 10;
  byId("age").textContent = old ? `Worked out ${span(secondsSince(oldest))} ago. A large cluster is read less often, to spare the scheduler.` : "";
}

function draw() {
  drawing(() => {
    const [status, where] = [source("status"), here()];
    const show = VIEWS.get(where.path[0]) ?? (() => heading("", "There is no such view"));
    // A ledger that is half loaded would show a cluster that never was.
    const fresh = el("div", status.data && status.data.mode !== "loading" && show(where));
    update(view, [...fresh.childNodes]);
    paintMap();
    showStanding(status);
    const name = view.querySelector("h1")?.firstChild?.textContent;
    document.title = name ? `${name} · Gangline` : "Gangline";
  });
}

function arrive() {
  const { path, query } = here();
  const searching = path[0] === "search";
  if (!(searching && document.activeElement === filter)) filter.value = (searching && query.get("q")) || "";
  for (const tab of document.querySelectorAll("nav a")) {
    if ([`#/${path[0]}`, `#/${path[0]}s`].includes(tab.hash)) tab.setAttribute("aria-current", "page");
    else tab.removeAttribute("aria-current");
  }
  const place = JSON.stringify([path, query.get("pool"), query.get("rack")]);
  if (shownPath !== null && place !== shownPath) {
    view.replaceChildren();
    byId("tip").hidden = true;
    scrollTo(0, 0);
    if (!(searching && document.activeElement === filter)) view.focus({ preventScroll: true });
  }
  shownPath = place;
  draw();
}

// One search is one step in the browser's history, however many keys it took.
function search() {
  clearTimeout(typing);
  const [q, searching] = [filter.value.trim(), here().path[0] === "search"];
  if (searching) location.replace(address(["search"], { q }));
  else if (q) location.assign(address(["search"], { q }));
}

filter.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
};
filter.addEventListener("keydown", (event) => event.key === "Enter" && search());
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === filter || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  filter.select();
});
addEventListener("hashchange", arrive);
addEventListener("resize", paintMap);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintMap);
follow(draw);
arrive();
