// The status page. Whatever comes from the daemon is set as text, never as markup.

const POLL_MS = 2000;
const REQUEST_TIMEOUT_MS = 5000;
// The daemon gives a table's ledger 10 s to answer.
const DETAIL_TIMEOUT_MS = 15000;
const SAMPLES = 120;
const MAX_ALERTS = 10;
const AXIS = 86;
const SVG = new Set(["svg", "rect", "line", "text", "title"]);

const byId = (id) => document.getElementById(id);

function el(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// What is unchanged is left alone, so that a selection in it survives.
function show(parent, children) {
  const shown = [...parent.children];
  if (shown.length !== children.length || children.some((child, at) => !child.isEqualNode(shown[at]))) {
    parent.replaceChildren(...children);
  }
}

const orDash = (format) => (value) => (value == null ? "–" : format(value));
const count = orDash((value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 }));
const size = orDash((bytes) => {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${count(bytes / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});
const span = orDash((seconds) => {
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([length]) => seconds >= 2 * length) ?? [1, "s"];
  return `${count(Math.max(seconds, 0) / length)} ${unit}`;
});
const clock = (ms) => `${new Date(ms).toISOString().slice(11, 19)} UTC`;
const text = (x, y, words, kind = "") => el("text", { x, y, class: kind }, words);
const rule = (y, width) => el("line", { x1: AXIS, x2: width, y1: y, y2: y });
const box = (kind, x, y, width, height, hint) => el("rect", { class: kind, x, y, width, height }, el("title", {}, hint));
const drawing = (label, width, height, parts) => el("svg", { width, height, role: "img", "aria-label": label }, parts);
const key = (kind, words) => el("small", { class: `key ${kind}` }, words);

function plot(rates, sampleSeconds, width, height) {
  const greatest = Math.max(1, ...rates);
  const unit = 10 ** Math.floor(Math.log10(greatest)) / 2;
  const [top, step, floor] = [Math.ceil(greatest / unit) * unit, (width - AXIS) / SAMPLES, height - 16];
  const y = (rate) => floor - (rate / top) * (floor - 8);
  const bar = (rate, at) =>
    box("write", width - (rates.length - at) * step, y(rate), Math.max(step - 1, 1), floor - y(rate), `${count(rate)} a second`);
  return drawing("Records a second", width, height, [
    ...[0, top / 2, top].flatMap((rate) => [rule(y(rate), width), text(AXIS - 8, y(rate) + 4, count(rate), "end")]),
    ...rates.map(bar),
    text(AXIS, height - 2, `${span(SAMPLES * sampleSeconds)} ago`),
    text(width, height - 2, "now", "end"),
  ]);
}

// A lane for each kind of action. A write's height is the keys that it changed, and every width is time.
function timeline(instants, nowMs, width) {
  const first = Math.min(...instants.map((one) => one.began_ms));
  const last = Math.max(...instants.map((one) => one.completed_ms ?? Math.max(nowMs, one.began_ms)), first + 1);
  const x = (ms) => AXIS + ((ms - first) / (last - first)) * (width - AXIS - 3);
  const keys = ({ counts }) => (counts.upserts ?? 0) + (counts.deletes ?? 0);
  const most = Math.max(1, ...instants.map(keys));
  const floors = { write: 44, compaction: 62, clean: 80 };
  const mark = (one) => {
    const lane = one.action in floors ? one.action : "write";
    const height = lane === "write" ? 3 + (37 * keys(one)) / most : 11;
    const length = Math.max(3, x(one.completed_ms ?? last) - x(one.began_ms));
    const counts = Object.entries(one.counts).map(([name, value]) => `${count(value)} ${name.replace("_", " ")}`);
    const took = one.completed_ms ? `${count(one.completed_ms - one.began_ms)} ms` : "pending";
    const hint = [`${one.action} ${one.instant}`, took, ...counts].join(", ");
    return box(one.completed_ms ? lane : `${lane} pending`, x(one.began_ms), floors[lane] - height, length, height, hint);
  };
  return drawing("Timeline", width, 96, [
    ...Object.entries(floors).flatMap(([lane, y]) => [rule(y, width), text(AXIS - 8, y - 2, `${lane}s`, "end")]),
    ...instants.map(mark),
    text(AXIS, 94, clock(first)),
    text(width, 94, clock(last), "end"),
  ]);
}

// A row for each slice: its base file, and then its logs, as wide as they are large.
function slices(all, width) {
  const bytes = (slice) => slice.log_bytes.reduce((sum, log) => sum + log, slice.base_bytes);
  const [left, right, pitch] = [Math.min(250, width / 3), 150, 17];
  const scale = Math.max(width - left - right, 20) / Math.max(1, ...all.map(bytes));
  const row = (slice, at) => {
    const [y, name] = [at * pitch, `${slice.partition ?? ""} ${slice.file_id.slice(0, 8)}`.trim()];
    const fits = Math.floor(left / 7);
    let x = left;
    const file = (kind, length, hint) => {
      x += length * scale;
      return box(kind, x - length * scale, y + 2, Math.max(length * scale - 1, 0.5), pitch - 4, hint);
    };
    return [
      text(left - 8, y + 12, name.length > fits ? `…${name.slice(1 - fits)}` : name, "end"),
      file(slice.is_planned ? "compaction" : "write", slice.base_bytes, `${name}: ${count(slice.base_rows)} rows`),
      ...slice.log_bytes.map((log) => file("log", log, size(log))),
      text(x + 8, y + 12, `${size(bytes(slice))}, ${slice.log_bytes.length} log(s)`),
    ];
  };
  return drawing("File slices", width, all.length * pitch, all.flatMap(row));
}

const stateOf = (table) => (table.waiting ? "waiting" : table.state);

function tableRow(table, chosen, nowMs) {
  const number = (words, warns) => el("td", { class: warns ? "number warns" : "number" }, words);
  return el(
    "tr",
    { class: table.name === chosen ? "chosen" : "" },
    el("td", {}, el("a", { href: `#${encodeURIComponent(table.name)}` }, table.name)),
    el("td", { class: `state ${stateOf(table)}` }, stateOf(table)),
    number(span(table.lag_seconds)),
    number(count(table.lag_offsets)),
    number(count(table.records_per_second)),
    number(count(table.rows)),
    number(size(table.bytes)),
    number(count(table.logs)),
    number(count(table.dead_letters), table.dead_letters > 0),
    number(table.last_commit_ms ? `${span(Math.round((nowMs - table.last_commit_ms) / 1000))} ago` : "–"),
  );
}

function notice(kind, title, words, commands = []) {
  const codes = commands.map((command) => el("code", {}, command));
  return el("div", { class: `alert ${kind}` }, el("strong", {}, title), el("p", {}, words), codes);
}

function alerts(status, tables) {
  const all = [
    status.not_ready && notice("waiting", "Not ready", status.not_ready),
    status.reload_refused && notice("", "The last reload was refused, and changed nothing", status.reload_refused),
    ...Object.entries(status.restarted_tasks).map(([task, times]) =>
      notice("waiting", `The background task “${task}” has died ${times} time(s)`, "It was started again. The log has the cause."),
    ),
    ...tables.map((table) => table.reason && notice("", `${table.name} has stopped`, table.reason, table.remedies)),
    ...tables.map((table) => table.waiting && notice("waiting", `${table.name} is waiting`, table.waiting)),
  ].filter(Boolean);
  const more = all.length - MAX_ALERTS;
  return more > 0 ? [...all.slice(0, MAX_ALERTS), notice("", `${more} more`, "Filter the tables to see them.")] : all;
}

function detail(table, status, width) {
  const source = table.topic ? `from ${table.topic}` : "derived";
  const heading = el("h2", {}, table.name, el("small", {}, `${source}, in ${table.location}`));
  if (!table.timeline?.length) return [heading, el("p", { class: "faint" }, table.error ?? "It has no commit yet.")];
  const some = table.file_groups > table.slices.length && `the ${table.slices.length} of ${count(table.file_groups)} with the most logs`;
  return [
    heading,
    plot(table.throughput, status.sample_seconds, width, 70),
    el("h3", {}, "Timeline", el("small", {}, `the last ${table.timeline.length} instants`)),
    timeline(table.timeline, status.now_ms, width),
    el("h3", {}, "File slices", key("write", "base file"), key("compaction", "being compacted"), key("log", "log"), el("small", {}, some)),
    slices(table.slices, width),
  ];
}

async function fetched(path, timeoutMs) {
  // A page's address may hold its login, which fetch refuses. The browser sends that by itself.
  const url = new URL(path, location.origin + location.pathname);
  const answer = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(timeoutMs) });
  if (!answer.ok) throw new Error(`${path} answered ${answer.status}`);
  return answer.json();
}

// The last answers, and why the last request for them failed, if it did.
const overview = { status: null, tables: [], failure: null };
// The same for the chosen table. A late answer for another table fills an object that is no longer shown.
let chosen = { name: null };

function linkedName() {
  const fragment = location.hash.slice(1);
  try {
    return decodeURIComponent(fragment);
  } catch {
    return fragment;
  }
}

const isListed = (name) => overview.tables.some((table) => table.name === name);

function chosenDetail(width) {
  const { name, table, failure } = chosen;
  const saying = (words) => [el("h2", {}, name), el("p", { class: "faint" }, words)];
  if (!isListed(name)) return saying("No such table.");
  if (failure) return saying(`Its details could not be loaded: ${failure}. Trying again…`);
  return table ? detail(table, overview.status, width) : saying("Loading…");
}

function staleNotice() {
  const since = overview.status ? `They are of ${clock(overview.status.now_ms)}. ` : "";
  return notice("", "varved does not answer, so these figures are old", since + overview.failure);
}

function draw() {
  const { status, tables: all, failure } = overview;
  const tables = all.filter((table) => table.name.toLowerCase().includes(byId("filter").value.toLowerCase()));
  document.body.classList.toggle("stale", Boolean(failure));
  show(byId("alerts"), [...(failure ? [staleNotice()] : []), ...(status ? alerts(status, tables) : [])]);
  if (!status) return;

  const name = linkedName() || tables[0]?.name;
  if (name !== chosen.name) {
    chosen = { name };
    loadDetail(chosen);
  }
  const width = byId("throughput").clientWidth;
  const states = [...new Set(all.map(stateOf))].sort();
  const memory = `${size(status.resident_bytes)} of ${size(status.budget_bytes)}`;
  byId("process").textContent = `${status.version} · ${status.warehouse} · ${memory}`;
  byId("counts").textContent = states.map((state) => `${all.filter((one) => stateOf(one) === state).length} ${state}`).join(", ");
  show(byId("throughput"), [plot(status.throughput, status.sample_seconds, width, 96)]);
  show(byId("tables"), tables.map((table) => tableRow(table, name, status.now_ms)));
  byId("detail").hidden = !name;
  show(byId("detail"), name ? chosenDetail(width) : []);
}

async function loadDetail(wanted) {
  if (wanted.isLoading || !isListed(wanted.name)) return;
  wanted.isLoading = true;
  try {
    wanted.table = await fetched(`api/tables/${encodeURIComponent(wanted.name)}`, DETAIL_TIMEOUT_MS);
    wanted.failure = null;
  } catch (error) {
    wanted.failure = error.message;
  }
  wanted.isLoading = false;
  draw();
}

async function loadOverview() {
  try {
    const answers = ["api/status", "api/tables"].map((path) => fetched(path, REQUEST_TIMEOUT_MS));
    [overview.status, overview.tables] = await Promise.all(answers);
    overview.failure = null;
  } catch (error) {
    overview.failure = error.message;
  }
  draw();
}

byId("filter").addEventListener("input", draw);
addEventListener("hashchange", draw);
addEventListener("resize", draw);
for (;;) {
  if (!document.hidden) {
    await loadOverview();
    // It is not awaited, so that a slow ledger does not hold up the other figures.
    loadDetail(chosen);
  }
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
