// Asks for /status each second and shows it, or asks for a key.

import { Refusal, request } from "./api.js";
import { Chart } from "./chart.js";
import { byId, element, fill, number } from "./dom.js";
import { dropKey, forgetEverywhere, key, setKey } from "./storage.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const main = document.querySelector("main");
const charts = {
  written: new Chart(byId("written"), " tok/s"),
  read: new Chart(byId("read"), " tok/s"),
  cache: new Chart(byId("cache"), "%", ["in use", "kept"]),
};
/** The last poll's time and counts, unless it failed. */
let previous = null;
let connected;

/** Resolves when the server has first answered, and the chat is in view. */
export const whenConnected = new Promise((resolve) => (connected = resolve));
/** Has the event `lock` whenever the page asks for a key. */
export const login = new EventTarget();
/** In tokens, or null without a model. */
export let contextLength = null;

const percent = (part, whole) => (whole ? (100 * part) / whole : 0);
const speed = (rate) => (rate ? `${number(rate)} tok/s` : "–");

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${number(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** `outage` says why requests get no answer now. It stays in view with the state, while `notices` scroll away. */
function showState(state, outage = "", notices = []) {
  byId("state").dataset.state = state;
  fill(byId("state"), state.replaceAll("-", " "));
  fill(byId("outage"), outage);
  byId("outage").hidden = !outage;
  fill(byId("notices"), ...notices.filter(Boolean).map((text) => element("p", "notice", text)));
}

function showDevice({ kernels }) {
  const kind = kernels.find(({ subject }) => subject === "device.kind");
  const badge = byId("device");
  badge.hidden = !kind;
  if (!kind) return;
  fill(badge, kind.value === "cpu" ? "CPU" : "GPU");
  badge.title = kind.reason;
  badge.classList.toggle("warning", kind.is_warning);
}

function showTexts({ model, version, effort, requests, cache, memory, speed: recent, speculation }) {
  const texts = {
    model: model ?? "",
    version: `v${version}`,
    running: `${number(requests.running)} running`,
    waiting: `${number(requests.waiting + requests.held)} waiting, ${number(requests.total)} so far`,
    decode: speed(recent.decode),
    prefill: recent.prefill ? `prompts ${speed(recent.prefill)}` : "",
    hits: cache.asked ? `${number(percent(cache.found, cache.asked))}%` : "–",
    asked: `of ${number(cache.asked)} prompt tokens`,
    acceptance: speculation ? `${number(100 * speculation.acceptance)}%` : "",
    draft: speculation ? `drafting ${number(speculation.draft_length)} tokens` : "",
    "memory-total": size(memory.total),
  };
  for (const [id, text] of Object.entries(texts)) fill(byId(id), text);
  fill(byId("effort").options[0], `default (${effort})`);
  byId("speculation").hidden = !speculation;
  document.title = model ? `${model} · gptoss` : "gptoss";
}

function showMemory({ memory, cache }) {
  const parts = [
    ["Weights", memory.weights],
    [`Cache, ${number(cache.capacity)} tokens`, memory.cache],
    ["Working", memory.working],
  ];
  // Requests are in the system's memory, and the total of a discrete GPU is of its own.
  const isApart = memory.requests > 0 && memory.weights + memory.cache + memory.working === memory.total;
  const requests = [isApart ? "Requests, in system memory" : "Requests", memory.requests];
  const row = ([name, bytes], index) =>
    element("div", "", element("dt", `key series-${index}`, name), element("dd", "", size(bytes)));
  const stripe = ([, bytes], index) => {
    const made = element("span", `series-${index}`);
    made.style.width = `${percent(bytes, memory.total)}%`;
    return made;
  };
  fill(byId("memory"), ...[...parts, requests].map(row));
  byId("memory-bar").replaceChildren(...(isApart ? parts : [...parts, requests]).map(stripe));
}

function showKernels({ kernels }) {
  const row = ({ subject, value, reason, is_warning }) => {
    const cells = [element("dt", "", subject), element("dd", "value", value), element("dd", "reason", reason)];
    return element("div", is_warning ? "warning" : "", ...cells);
  };
  fill(byId("kernels"), ...kernels.map(row));
  byId("choices").hidden = kernels.length === 0;
}

/** Charts the prompt tokens of the steps that have ended since the last poll, over the time that those steps took. */
function showPrefill(time, { tokens, step_seconds: stepSeconds }) {
  const read = tokens.read - previous.tokens.read;
  const readMs = 1000 * (tokens.read_seconds - previous.tokens.read_seconds);
  const pollMs = time - previous.time;
  if (read > 0 && readMs > 0) {
    const since = readMs > pollMs ? time - 1000 * stepSeconds - readMs : time;
    charts.read.add(time, [(1000 * read) / readMs], since);
  } else if (1000 * stepSeconds > pollMs / 2) {
    charts.read.wait(time);
  } else {
    charts.read.add(time, [0]);
  }
}

function showCharts(status) {
  const { tokens, cache } = status;
  const time = performance.now();
  if (previous) {
    // The counts start again with each model.
    const written = Math.max(0, tokens.written - previous.tokens.written);
    charts.written.add(time, [(1000 * written) / (time - previous.time)]);
    showPrefill(time, status);
  }
  charts.cache.add(time, [percent(cache.used, cache.capacity), percent(cache.kept, cache.capacity)]);
  previous = { time, tokens };
}

function showGap() {
  previous = null;
  for (const chart of Object.values(charts)) chart.addGap(performance.now());
}

function askForKey(refusal) {
  showState("locked");
  fill(byId("refusal"), key ? refusal.message : "");
  dropKey();
  login.dispatchEvent(new Event("lock"));
  main.hidden = byId("forget").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll() {
  try {
    const status = await (await request("status", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();
    showState(status.state, status.state === "ready" ? "" : status.detail, [status.download, ...status.warnings]);
    for (const show of [showDevice, showTexts, showMemory, showKernels, showCharts]) show(status);
    main.hidden = false;
    main.classList.remove("stale");
    byId("forget").hidden = !key;
    contextLength = status.context;
    connected();
  } catch (error) {
    showGap();
    if (error.status === 401) return askForKey(error);
    main.classList.add("stale");
    if (error instanceof Refusal) showState("refused", error.message);
    else showState("unreachable", "The server does not answer. This page keeps trying.");
    // Only a change of settings lifts this one, and each try is a line in the log.
    if (error.status === 403) return;
  }
  setTimeout(poll, POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim(), byId("remember").checked);
  byId("key").value = "";
  byId("login").hidden = true;
  poll();
});

byId("forget").addEventListener("click", forgetEverywhere);

// The chat takes the height that the header and the notices leave, so that its buttons stay on the screen.
const heights = new ResizeObserver(() => {
  const { style } = document.documentElement;
  style.setProperty("--top-height", `${byId("top").offsetHeight}px`);
  style.setProperty("--notices-height", `${byId("notices").offsetHeight}px`);
});
for (const id of ["top", "notices"]) heights.observe(byId(id));

poll();
