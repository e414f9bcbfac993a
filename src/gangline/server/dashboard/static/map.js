// Draws the GPUs on a canvas: 40,000 elements would make a page crawl.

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

export const HELD = ["reserved", "held", "spare"];

// `jobs` has a colour for each job, and whether the filter matches it.
// Returns a function that finds the node at a point.
export function drawMap(canvas, racks, jobs, matches, selected) {
  const width = canvas.parentElement.clientWidth;
  const { cell, gap, rows, labels, boxes, height } = fittingLayout(racks, width);
  const scale = Math.min(devicePixelRatio, TALLEST / height);
  Object.assign(canvas, { width: width * scale, height: height * scale });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const style = getComputedStyle(canvas);
  const theme = (name) => style.getPropertyValue(name);
  const [free, bad, text] = ["--free", "--bad", "--text"].map(theme);
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = `500 ${cell >= 9 ? 12 : 10}px ${style.fontFamily}`;
  for (const label of labels) drawLabel(pen, label, theme);
  const size = cell - 1;
  let ink = null; // setting a colour costs more than drawing with it
  const paint = (colour, lit, left, top, tall) => {
    if (ink !== colour) pen.fillStyle = ink = colour;
    pen.globalAlpha = lit ? 1 : 0.2;
    pen.fillRect(left, top, size, tall);
  };
  for (const { node: [name, state, cards], rack, x, y, w, h } of boxes) {
    const found = matches(name) || matches(rack);
    for (let i = 0; i < cards.length / 2; i++) {
      const [used, job] = [cards[2 * i], jobs[cards[2 * i + 1]]];
      const [left, top] = [x + Math.floor(i / rows) * cell, y + (i % rows) * cell];
      const lit = found || job?.found;
      if (used < WHOLE) paint(used < 0 ? bad : free, lit, left, top, size);
      if (job) {
        const filled = Math.max(Math.round((size * used) / WHOLE), 1);
        paint(job.colour, lit, left, top + size - filled, filled);
      }
    }
    if (!state && name !== selected) continue;
    pen.globalAlpha = 1;
    ink = null;
    if (HELD.includes(state)) {
      pen.fillStyle = text;
      pen.fillRect(x, y + h, w - 1, 2);
    }
    if (name === selected || !HELD.includes(state)) {
      pen.strokeStyle = name === selected ? text : bad;
      pen.strokeRect(x - 1.5, y - 1.5, w + 2, h + 2);
    }
  }
  return (x, y) => boxes.find((b) => x >= b.x && x < b.x + b.w + gap && y >= b.y && y < b.y + b.h)?.node;
}
