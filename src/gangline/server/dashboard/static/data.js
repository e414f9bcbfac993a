// A view says what it needs as it is drawn. That is fetched, and kept fresh while it is needed.

const POLL_MS = 2000;
const PATIENCE_MS = 60000;
const STATUS_PATIENCE_MS = 12000;

const sources = new Map();
let needed = new Set();
let changed = () => {};
let skew = 0;

// By the scheduler's clock, which the browser's may differ from.
export const now = () => Date.now() / 1000 + skew;

// `data` is undefined until the first answer, and `error` says why the last request failed.
export function source(route, parameters = {}) {
  const given = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));
  const url = `api/${route}${given.size ? `?${given}` : ""}`;
  if (!sources.has(url)) sources.set(url, { route, url, asked: -Infinity });
  needed.add(url);
  return sources.get(url);
}

export const need = (route, parameters) => source(route, parameters).data;
export const inUse = () => [...sources.values()];

export function drawing(draw) {
  needed = new Set();
  draw();
  for (const url of sources.keys()) if (!needed.has(url)) sources.delete(url);
  poll();
}

export function follow(onChange) {
  changed = onChange;
  setInterval(poll, POLL_MS / 4);
}

function poll() {
  if (document.hidden) return;
  for (const each of sources.values()) {
    if (!each.busy && performance.now() > each.asked + POLL_MS) load(each);
  }
}

async function load(each) {
  each.busy = true;
  const [tag, error] = [each.tag, each.error];
  try {
    const signal = AbortSignal.timeout(each.route === "status" ? STATUS_PATIENCE_MS : PATIENCE_MS);
    const response = await fetch(each.url, { signal, headers: tag ? { "If-None-Match": tag } : {} });
    if (response.status !== 304) {
      if (!response.ok) throw new Error((await response.text()).slice(0, 200));
      each.data = await response.json();
      each.tag = response.headers.get("ETag");
    }
    if (each.route === "status") skew = each.data.now - Date.now() / 1000;
    each.made = Date.now() / 1000 - Number(response.headers.get("Age"));
    each.error = "";
  } catch (failure) {
    each.error = failure.message || "no answer";
  }
  Object.assign(each, { busy: false, asked: performance.now() });
  if (!tag || each.tag !== tag || each.error !== error) changed();
}
