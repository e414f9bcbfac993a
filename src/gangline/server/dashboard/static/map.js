// Draws the GPUs on a canvas: 40,000 elements would make a page crawl.

import { byId, el, update } from "./dom.js";
import { address, byName, count } from "./parts.js";

export const HELD = ["reserved", "held", "spare"];

const JOBS_IN_TIP = 8;
const WHOLE = 1000;
const LABEL = 18;
const TALLEST = 16000; // in device pixels; browsers refuse much more

// Of the two largest card sizes that keep the map short, the one that fills more of its width.
function fittingLayout(racks, width) {
  const cards = racks.flatMap(([, nodes]) => nodes.map((node) => node[2].length / 2));
  const total = cards.reduce((sum, n) => sum + n, 0);
  const most = cards.reduce((most, n) => Math.max(most, n), 1);
  const height = total <= 1024 ? 340 : 560;
  const fitting = [];
  let cell = Math.min(Math.floor(Math.sqrt((width * height) / total)), 24);
  for (; cell > 3 && fitting.length < 2; cell--) {
    const tried = layout(racks, width, cell, most);
    if (tried.height <= height) fitting.push(tried);
  }
  return fitting.sort((a, b) => b.right - a.right)[0] ?? layout(racks, width, 3, most);
}

// Racks flow like words, and the nodes in a rack like its letters.
function layout(racks, width, cell, mostCards) {
  const rows = Math.min(cell >= 9 ? 4 : 8, mostCards);
  const gap = cell >= 9 ? Math.round(cell / 3) : 0;
  const between = cell >= 9 ? 16 : 12;
  const tall = rows * cell;
  const labels = [];
  const boxes = [];
  let [x, y, right, bottom] = [0, 0, 0, 0];
  for (const [name, nodes] of racks) {
    const wide = (node) => Math.ceil(node[2].length / 2 / rows) * cell;
    const wanted = nodes.reduce((sum, node) => sum + wide(node) + gap, 0) - gap;
    const span = Math.min(Math.max(wanted, 64), width - 4);
    if (x && x + span > width - 4) [x, y] = [0, bottom + between / 2];
    labels.push({ name, nodes, x: x + 2, y, span });
    let [left, top] = [0, y + LABEL];
    for (const node of nodes) {
      if (left && left + wide(node) > span) [left, top] = [0, top + tall + gap + 3];
      boxes.push({ node, rack: name, x: x + left + 2, y: top, w: wide(node), h: tall });
      left += wide(node) + gap;
    }
    bottom = Math.max(bottom, top + tall);
    right = Math.max(right, x + span);
    x += span + between;
  }
  return { cell, gap, rows, labels, boxes, right, height: bottom + 3 };
}

function drawLabel(pen, { name, nodes, x, y, span }, theme) {
  let [used, total] = [0, 0];
  for (const [, , cards] of nodes) {
    for (let i = 0; i < cards.length; i += 2) used += Math.max(cards[i], 0) / WHOLE;
    total += cards.length / 2;
  }
  const title = name || "no rack";
  const tally = `${Math.round(used)}/${total}`;
  let shown = title.slice(-80);
  while (shown.length > 2 && pen.measureText(shown).width > span) shown = `…${shown.slice(2)}`;
  pen.fillStyle = theme("--text");
  pen.fillText(shown, x, y + 12);
  pen.fillStyle = theme("--faint");
  if (pen.measureText(`${title}  ${tally}`).width <= span) {
    pen.fillText(tally, x + span - pen.measureText(tally).width, y + 12);
  }
}

function draw(canvas, { racks, jobs }, colourOf, width) {
  const { cell, gap, rows, labels, boxes, height } = fittingLayout(racks, width);
  const scale = Math.min(devicePixelRatio, TALLEST / height);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const style = getComputedStyle(canvas);
  const theme = (name) => style.getPropertyValue(name);
  const [free, unusable, bad, text] = ["--free", "--unusable", "--bad", "--text"].map(theme);
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = `500 ${cell >= 9 ? 12 : 10}px ${style.fontFamily}`;
  pen.strokeStyle = bad;
  for (const label of labels) drawLabel(pen, label, theme);
  const size = cell - 1;
  let ink = null; // setting a colour costs more than drawing with it
  const paint = (colour, ...rectangle) => {
    if (ink !== colour) pen.fillStyle = ink = colour;
    pen.fillRect(...rectangle);
  };
  for (const { node: [, state, cards], x, y, w, h } of boxes) {
    const closed = state && !HELD.includes(state);
    for (let i = 0; i < cards.length / 2; i++) {
      const [used, job] = [cards[2 * i], jobs[cards[2 * i + 1]]];
      const [left, top] = [x + Math.floor(i / rows) * cell, y + (i % rows) * cell];
      if (used < WHOLE) paint(used < 0 || closed ? unusable : free, left, top, size, size);
      if (job) {
        const filled = Math.max(Math.round((size * used) / WHOLE), 1);
        paint(colourOf(job[1]), left, top + size - filled, size, filled);
      }
    }
    if (closed) pen.strokeRect(x - 1.5, y - 1.5, w + 2, h + 2);
    else if (state) paint(text, x, y + h, w - 1, 2);
  }
  return { boxes, gap };
}

let wanted = null; // the state and its colours
let drawn = {}; // what the canvas shows
let chosen = ""; // the node under the pointer, or that the arrow keys have reached

export function mapOf(state, colourOf) {
  wanted = { state, colourOf };
  const label = "Map of GPUs. The arrow keys choose a node, and Enter opens it.";
  return el("div#floor", el("canvas#map", { tabindex: 0, role: "application", "aria-label": label }));
}

// The page calls this once the canvas has its place, and so its width.
export function paintMap() {
  const canvas = byId("map");
  if (!canvas) return;
  const { state, colourOf } = wanted;
  const look = [canvas.parentElement.clientWidth, getComputedStyle(canvas).getPropertyValue("--text")].join();
  if (drawn.canvas === canvas && drawn.state === state && drawn.look === look) return;
  for (const named of [state.racks, ...state.racks.map(([, nodes]) => nodes)]) named.sort((a, b) => byName(a[0], b[0]));
  drawn = { canvas, state, look, ...draw(canvas, state, colourOf, canvas.parentElement.clientWidth) };
  canvas.onpointermove = (event) => event.pointerType === "mouse" && choose(boxAt(event));
  canvas.onpointerleave = canvas.onblur = () => choose(null);
  canvas.onclick = (event) => open(boxAt(event));
  canvas.onfocus = () => canvas.matches(":focus-visible") && reach(current() ?? drawn.boxes[0]);
  canvas.onkeydown = steer;
}

const current = () => drawn.boxes.find((box) => box.node[0] === chosen);
const open = (box) => box && location.assign(address(["node", box.node[0]]));

function boxAt({ offsetX: x, offsetY: y }) {
  return drawn.boxes.find((b) => x >= b.x && x < b.x + b.w + drawn.gap && y >= b.y && y < b.y + b.h);
}

function steer(event) {
  const { boxes } = drawn;
  const from = current() ?? boxes[0];
  const nearest = (sign) => {
    const distance = (box) => 10000 * Math.abs(box.y - from.y) + Math.abs(box.x - from.x);
    return boxes.filter((box) => sign * (box.y - from.y) > 0).sort((a, b) => distance(a) - distance(b))[0];
  };
  const moves = {
    ArrowLeft: () => boxes[boxes.indexOf(from) - 1],
    ArrowRight: () => boxes[boxes.indexOf(from) + 1],
    ArrowUp: () => nearest(-1),
    ArrowDown: () => nearest(1),
    Home: () => boxes[0],
    End: () => boxes.at(-1),
  };
  if (event.key === "Enter") open(from);
  else if (event.key === "Escape") choose(null);
  else if (moves[event.key] && !event.altKey) {
    event.preventDefault();
    reach(moves[event.key]() ?? from);
  }
}

function reach(box) {
  const top = drawn.canvas.getBoundingClientRect().top + box.y;
  if (top < 20 || top + box.h > innerHeight - 120) scrollBy(0, top - innerHeight / 2);
  choose(box);
}

// The tip is laid over the node, so that it frames it and hangs its text below.
function choose(box) {
  const tip = byId("tip");
  tip.hidden = !box;
  drawn.canvas.style.cursor = box ? "pointer" : "";
  if (!box) return;
  const [name, state, cards] = box.node;
  const jobs = [...new Set(cards.filter((job, i) => i % 2 && job >= 0))].map((job) => drawn.state.jobs[job][0]);
  const lines = [...jobs.slice(0, JOBS_IN_TIP), jobs.length > JOBS_IN_TIP && `and ${count(jobs.length - JOBS_IN_TIP, "other")}`];
  const { left, top } = drawn.canvas.getBoundingClientRect();
  const side = left + box.x > innerWidth / 2 ? "right" : "left";
  chosen = name;
  update(tip, [el(`div.${side}`, el("b", name, state && ` (${state})`), lines.map((line) => line && el("div", line)))]);
  const frame = { left: scrollX + left + box.x - 2, top: scrollY + top + box.y - 2, width: box.w + 3, height: box.h + 3 };
  for (const [edge, pixels] of Object.entries(frame)) tip.style[edge] = `${pixels}px`;
}
