// The status page. Whatever comes from the daemon is set as text, never as markup.

const POLL_MS = 2000;
const REQUEST_TIMEOUT_MS = 5000;
// The daemon gives a table's ledger 10 s to answer.
const DETAIL_TIMEOUT_MS = 15000;
const SAMPLES = 120;
const MAX_ALERTS = 10;
const MAX_NAMES = 10;
// These two limits are those of VarvedTableStale and VarvedConsumerExpiring in config/alerts.yml.
const STALE_MS = 5 * 60 * 1000;
const EXPIRING_MS = 24 * 60 * 60 * 1000;
const AUDIT_SLACK_MS = 60 * 60 * 1000;
const AXIS = 86;
const SVG = new Set(["svg", "rect", "line", "text", "title"]);

const byId = (id) => document.getElementById(id);

function el(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}

// Nodes of one kind can stand in for each other. `data-key` ties a node to its subject, such as a row to its table.
const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Gives `parent` these children by changing the nodes that it has. Replacing them would drop the keyboard's focus and
// the selection at each refresh. So would moving them, which is why the nodes that are left over go first.
function show(parent, children) {
  const unmatched = new Map();
  for (const node of parent.childNodes) {
    if (!unmatched.has(kindOf(node))) unmatched.set(kindOf(node), []);
    unmatched.get(kindOf(node)).push(node);
  }
  const matches = children.map((child) => unmatched.get(kindOf(child))?.shift());
  for (const node of [...unmatched.values()].flat()) node.remove();

  let next = parent.firstChild;
  for (const [at, child] of children.entries()) {
    const match = matches[at];
    if (match) update(match, child);
    if (match === next) next = next.nextSibling;
    else parent.insertBefore(match ?? child, next);
  }
}

function update(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node instanceof Text) {
    node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    // Whether a <details> is open is the reader's choice.
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  show(node, [...wanted.childNodes]);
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
const moment = (ms) => `${new Date(ms).toISOString().slice(0, 10)} ${clock(ms)}`;
const ago = (ms, nowMs) => (ms == null ? "–" : `${span(Math.round((nowMs - ms) / 1000))} ago`);
const estimate = (value) => `~${value.toLocaleString("en", { maximumSignificantDigits: 3 })}`;
const shellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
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

const isStale = (table, nowMs) => table.complete_to_ms != null && nowMs - table.complete_to_ms > STALE_MS;

// The limit is that of VarvedAuditOverdue in config/alerts.yml.
function isProofOverdue({ proved_equal_ms, interval_seconds }, nowMs) {
  if (proved_equal_ms == null || interval_seconds == null) return false;
  return nowMs - proved_equal_ms > 2 * interval_seconds * 1000 + AUDIT_SLACK_MS;
}

// A table that runs is shown as `running` only while nothing is known to be amiss.
function stateOf(table, nowMs) {
  if (table.state !== "running") return table.state;
  if (table.waiting) return "waiting";
  if (isStale(table, nowMs)) return "stale";
  if (table.audit?.differences > 0) return "differs";
  return table.audit?.doubt ? "healing" : "running";
}

// A consumer that is current has nothing to lose, and one that has pulled nothing starts from the table's rows.
function consumerStateOf(consumer, nowMs) {
  const isAtRisk = consumer.state === "behind" && consumer.lag_seconds > 0;
  return isAtRisk && consumer.held_until_ms - nowMs < EXPIRING_MS ? "expiring" : consumer.state;
}

// Only a table that this daemon reads from a topic has a source time to know.
const hasSourceTime = (table) => table.complete_to_ms != null || (table.topic && table.state !== "elsewhere");

const tableLink = (name) => el("a", { href: `#${encodeURIComponent(name)}` }, name);
const stateCell = (state) => el("td", { class: `state ${state}`, "data-label": "State" }, state);
const figure = (label, content, warns) => el("td", { class: warns ? "number warns" : "number", "data-label": label }, content);
const hinted = (words, hint) => el("span", { title: hint }, words);

// The headings are the cells' labels, which a narrow screen shows in each cell instead.
function grid(rows) {
  const heading = (cell) => el("th", { class: cell.matches(".number") ? "number" : "" }, cell.dataset.label);
  return el("table", {}, el("thead", {}, el("tr", {}, [...rows[0].cells].map(heading))), el("tbody", {}, rows));
}

function completeTo(table, nowMs) {
  if (table.complete_to_ms == null) return hasSourceTime(table) ? "unknown" : "–";
  return hinted(ago(table.complete_to_ms, nowMs), moment(table.complete_to_ms));
}

function provedEqual(audit, nowMs) {
  if (!audit) return figure("Proved equal", "–");
  if (audit.proved_equal_ms == null) return figure("Proved equal", "never");
  const age = hinted(ago(audit.proved_equal_ms, nowMs), moment(audit.proved_equal_ms));
  return figure("Proved equal", age, isProofOverdue(audit, nowMs));
}

function rowCount(table) {
  if (table.rows == null || table.is_rows_exact) return count(table.rows);
  return hinted(estimate(table.rows), "An estimate, until the table's logs are compacted");
}

function tableRow(table, chosenName, showsAudits, nowMs) {
  return el(
    "tr",
    { class: table.name === chosenName ? "chosen" : "", "data-key": table.name },
    el("td", { "data-label": "Table" }, tableLink(table.name)),
    stateCell(stateOf(table, nowMs)),
    figure("Complete to", completeTo(table, nowMs), isStale(table, nowMs)),
    showsAudits && provedEqual(table.audit, nowMs),
    figure("Lag", span(table.lag_seconds)),
    figure("Offsets behind", count(table.lag_offsets)),
    figure("Records/s", count(table.records_per_second)),
    figure("Rows", rowCount(table)),
    figure("Size", size(table.bytes)),
    figure("Logs", count(table.logs)),
    figure("Dead letters", count(table.dead_letters), table.dead_letters > 0),
    figure("Last commit", ago(table.last_commit_ms, nowMs)),
  );
}

function consumerRow(consumer, nowMs) {
  return el(
    "tr",
    { "data-key": consumer.name },
    el("td", { "data-label": "Consumer" }, consumer.name),
    stateCell(consumerStateOf(consumer, nowMs)),
    figure("Lag", span(consumer.lag_seconds)),
    figure("History held until", moment(consumer.held_until_ms)),
  );
}

function notice(kind, title, words, commands = []) {
  const heading = el("strong", {}, title);
  const codes = commands.map((command) => el("code", {}, command));
  return el("div", { class: `alert ${kind}`, "data-key": heading.textContent }, heading, el("p", {}, words), codes);
}

const tableNotice = (kind, table, title, words, commands) => notice(kind, [tableLink(table.name), ` ${title}`], words, commands);

function someNames(tables) {
  const named = tables.slice(0, MAX_NAMES).map((table) => table.name);
  const others = tables.length > MAX_NAMES ? `, and ${tables.length - MAX_NAMES} more` : "";
  return named.join(", ") + others;
}

// One notice serves all stale tables, since a dead connector makes all of its tables stale at once.
function staleNotice(stale) {
  const oldestMs = Math.min(...stale.map((table) => table.complete_to_ms));
  const words = [
    `${someNames(stale)}: changes since ${moment(oldestMs)} may be missing.`,
    "If there is no lag, check that the connector runs and sends heartbeats.",
  ];
  return notice("", stale.length === 1 ? "1 table is stale" : `${stale.length} tables are stale`, words.join(" "));
}

// One notice serves all tables with the same problem, since a source that is down fails all of its tables at once.
function sourceNotices(tables) {
  const problems = new Set(tables.map((table) => table.audit?.problem).filter(Boolean));
  const having = (problem) => tables.filter((table) => table.audit?.problem === problem);
  return [...problems].map((problem) => notice("warning", `The source of ${someNames(having(problem))} cannot be asked`, problem));
}

function differencesLeft({ differences, why_unrepaired }) {
  const why = why_unrepaired ? `, since ${why_unrepaired}` : "";
  return `Its last audit left ${count(differences)} difference(s)${why}.`;
}

const differenceNotice = (table) => tableNotice("", table, "differs from its source", differencesLeft(table.audit));

function deadLetterNotice(table) {
  const [commonest] = table.dead_letter_reasons;
  const words = commonest ? `The commonest reason, for ${count(commonest.count)} of them: ${commonest.reason}` : "";
  const command = `varved dead-letters count ${shellWord(table.location)}`;
  return tableNotice("warning", table, "has dead letters", `${count(table.dead_letters)} in all. ${words}`, [command]);
}

function consumerNotice(table, consumer, nowMs) {
  const state = consumerStateOf(consumer, nowMs);
  if (state === "expired") {
    const words = "The history no longer reaches its position. After this command, its next pull has every row.";
    const command = `varved consumers reset ${shellWord(table.location)} ${shellWord(consumer.name)}`;
    return tableNotice("", table, `has an expired consumer, “${consumer.name}”`, words, [command]);
  }
  if (state !== "expiring") return null;
  const words = `Unless it pulls, the history that it needs may be cleaned from ${moment(consumer.held_until_ms)} on.`;
  return tableNotice("warning", table, `has a consumer that is about to expire, “${consumer.name}”`, words);
}

// Those past MAX_ALERTS are folded away, so the daemon's own and those of tables that stand still come first.
function alerts(status, tables) {
  const nowMs = status.now_ms;
  const inState = (state) => tables.filter((table) => stateOf(table, nowMs) === state);
  const stale = inState("stale");
  const all = [
    status.not_ready && notice("warning", "Not ready", status.not_ready),
    status.reload_refused && notice("", "The last reload was refused, and changed nothing", status.reload_refused),
    ...Object.entries(status.restarted_tasks).map(([task, times]) =>
      notice("warning", `The background task “${task}” has died ${times} time(s)`, "It was started again. The log has the cause."),
    ),
    stale.length > 0 && staleNotice(stale),
    ...inState("stopped").map((table) => tableNotice("", table, "has stopped", table.reason, table.remedies)),
    ...tables.filter((table) => table.audit?.differences > 0).map(differenceNotice),
    ...sourceNotices(tables),
    ...inState("waiting").map((table) => tableNotice("warning", table, "is waiting", table.waiting)),
    ...inState("resyncing").map((table) => tableNotice("warning", table, "is resyncing, and keeps its old rows until that ends", table.waiting)),
    ...tables.flatMap((table) => (table.consumers ?? []).map((consumer) => consumerNotice(table, consumer, nowMs))),
    ...tables.filter((table) => table.dead_letters > 0).map(deadLetterNotice),
  ].filter(Boolean);
  const folded = all.slice(MAX_ALERTS);
  if (folded.length === 0) return all;
  return [...all.slice(0, MAX_ALERTS), el("details", {}, el("summary", {}, `${folded.length} more alert(s)`), folded)];
}

// A headed part of a table's details.
const part = (title, notes, content) => el("div", { "data-key": title }, el("h3", {}, title, notes), content);
const note = (words) => el("small", {}, words);

function completeness(table, nowMs) {
  if (table.complete_to_ms == null) {
    return el("p", { class: "faint" }, "How complete it is will be known from its connector's next change or heartbeat.");
  }
  const words = `It has every change that its source made up to ${moment(table.complete_to_ms)}.`;
  return el("p", { class: isStale(table, nowMs) ? "warns" : "faint" }, words);
}

function auditStage({ stage, rows_read }) {
  if (stage === "reading") return `An audit is reading the source, and has ${count(rows_read)} row(s) so far.`;
  if (stage === "waiting") return "An audit is waiting for the table to get every change from before its reading.";
  return "An audit is judging the rows that differed.";
}

function lastRepair({ at_ms, cause, missing, extra, changed }) {
  const kinds = `${count(missing)} missing, ${count(extra)} extra, ${count(changed)} changed`;
  return `Last repaired at ${moment(at_ms)}, since ${cause}: ${kinds}.`;
}

function audits(audit, nowMs) {
  const item = (words, warns) => el("li", { class: warns ? "warns" : "" }, words);
  const proof =
    audit.proved_equal_ms == null
      ? "It has not been proved equal to its source."
      : `It was proved equal to its source as of ${moment(audit.proved_equal_ms)}.`;
  const items = [
    item(proof, isProofOverdue(audit, nowMs)),
    audit.differences > 0 && item(differencesLeft(audit), true),
    audit.problem && item(`Its source cannot be asked: ${audit.problem}`, true),
    audit.doubt && item(`It is in doubt until an audit ends, since ${audit.doubt}.`),
    audit.stage && item(auditStage(audit)),
    audit.last_repair && item(lastRepair(audit.last_repair)),
    item(`${count(audit.repaired_rows)} row(s) have been repaired in all.`),
  ];
  const schedule = audit.interval_seconds == null ? "only when in doubt" : `every ${span(audit.interval_seconds)}`;
  return part("Audits", note(schedule), el("ul", {}, items));
}

function deadLetters(table) {
  const item = (counted) => el("li", {}, el("strong", {}, count(counted.count)), ` ${counted.reason}`);
  return part("Dead letters", note("by reason"), el("ul", {}, table.dead_letter_reasons.map(item)));
}

function schemaChanges(table) {
  const latest = table.latest_schema_changes;
  const item = (change) => el("li", {}, el("span", { class: "faint" }, moment(change.at_ms)), ` ${change.text}`);
  const notes = table.schema_changes > latest.length && note(`the last ${latest.length} of ${count(table.schema_changes)}`);
  return part("Schema changes", notes, el("ul", {}, latest.map(item)));
}

function drawings(table, status, width) {
  if (!table.timeline?.length) return [el("p", { class: "faint" }, table.error ?? "It has no commit yet.")];
  const keys = [key("write", "base file"), key("compaction", "being compacted"), key("log", "log")];
  const some = table.file_groups > table.slices.length && `the ${table.slices.length} of ${count(table.file_groups)} with the most logs`;
  return [
    part("Records a second", [], plot(table.throughput, status.sample_seconds, width, 70)),
    part("Timeline", note(`the last ${table.timeline.length} instants`), timeline(table.timeline, status.now_ms, width)),
    part("File slices", [...keys, note(some)], slices(table.slices, width)),
  ];
}

function detailHeading(name, notes) {
  return el("h2", {}, name, notes, el("button", { type: "button" }, "Back to the list"));
}

function detail(table, status, width) {
  const source = table.topic ? `from ${table.topic}` : "derived";
  const consumers = (table.consumers ?? []).map((consumer) => consumerRow(consumer, status.now_ms));
  return [
    detailHeading(table.name, note(`${source}, in ${table.location}`)),
    hasSourceTime(table) && completeness(table, status.now_ms),
    table.audit && audits(table.audit, status.now_ms),
    table.dead_letters > 0 && deadLetters(table),
    consumers.length > 0 && part("Consumers", [], grid(consumers)),
    table.latest_schema_changes?.length > 0 && schemaChanges(table),
    ...drawings(table, status, width),
  ].filter(Boolean);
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
  const saying = (words) => [detailHeading(name), el("p", { class: "faint" }, words)];
  if (!isListed(name)) return saying("No such table.");
  if (failure) return saying(`Its details could not be loaded: ${failure}. Trying again…`);
  return table ? detail(table, overview.status, width) : saying("Loading…");
}

function unansweredNotice() {
  const since = overview.status ? `They are of ${clock(overview.status.now_ms)}. ` : "";
  return notice("", "varved does not answer, so these figures are old", since + overview.failure);
}

function filtered(tables, nowMs) {
  const sought = byId("filter").value.trim().toLowerCase();
  return tables.filter((table) => table.name.toLowerCase().includes(sought) || stateOf(table, nowMs) === sought);
}

function stateCounts(tables, nowMs) {
  const states = tables.map((table) => stateOf(table, nowMs));
  const counted = (state) => `${states.filter((other) => other === state).length} ${state}`;
  return [...new Set(states)].sort().map(counted).join(", ");
}

function draw() {
  const { status, tables, failure } = overview;
  document.body.classList.toggle("unanswered", Boolean(failure));
  show(byId("alerts"), [...(failure ? [unansweredNotice()] : []), ...(status ? alerts(status, tables) : [])]);
  if (!status) return;

  const listed = filtered(tables, status.now_ms);
  const name = linkedName() || listed[0]?.name;
  if (name !== chosen.name) {
    chosen = { name };
    loadDetail(chosen);
  }
  const width = byId("throughput").clientWidth;
  const memory = `${size(status.resident_bytes)} of ${size(status.budget_bytes)}`;
  const showsAudits = tables.some((table) => table.audit);
  const rows = listed.map((table) => tableRow(table, name, showsAudits, status.now_ms));
  byId("process").textContent = `${status.version} · ${status.warehouse} · ${memory}`;
  byId("counts").textContent = stateCounts(tables, status.now_ms);
  show(byId("throughput"), [plot(status.throughput, status.sample_seconds, width, 96)]);
  show(byId("tables"), [rows.length > 0 ? grid(rows) : el("p", { class: "faint" }, "No tables.")]);
  byId("detail").hidden = !name;
  show(byId("detail"), name ? chosenDetail(width) : []);
}

// The details lie below the list, so choosing a table takes the screen and the keyboard there.
function openDetail() {
  draw();
  if (!linkedName()) return;
  byId("detail").focus({ preventScroll: true });
  byId("detail").scrollIntoView();
}

function returnToList() {
  const place = document.querySelector("#tables .chosen a") ?? byId("filter");
  place.focus();
}

async function loadDetail(wanted) {
  if (wanted.isLoading || !isListed(wanted.name)) return;
  const isFirstLoad = !wanted.table && !wanted.failure;
  wanted.isLoading = true;
  try {
    wanted.table = await fetched(`api/tables/${encodeURIComponent(wanted.name)}`, DETAIL_TIMEOUT_MS);
    wanted.failure = null;
  } catch (error) {
    wanted.failure = error.message;
  }
  wanted.isLoading = false;
  draw();
  // The page was too short to scroll all the way to the details while they were loading.
  if (isFirstLoad && document.activeElement === byId("detail")) byId("detail").scrollIntoView();
}

async function loadOverview() {
  const isFirstLoad = !overview.status;
  try {
    const answers = ["api/status", "api/tables"].map((path) => fetched(path, REQUEST_TIMEOUT_MS));
    [overview.status, overview.tables] = await Promise.all(answers);
    overview.failure = null;
  } catch (error) {
    overview.failure = error.message;
  }
  if (isFirstLoad) openDetail();
  else draw();
}

byId("filter").addEventListener("input", draw);
byId("detail").addEventListener("click", (event) => {
  if (event.target.matches("button")) returnToList();
});
addEventListener("hashchange", openDetail);
// A link to the table that is chosen already causes no `hashchange`.
addEventListener("click", (event) => {
  if (event.target.href !== location.href) return;
  event.preventDefault();
  openDetail();
});
addEventListener("resize", draw);
for (;;) {
  if (!document.hidden) {
    await loadOverview();
    // It is not awaited, so that a slow ledger does not hold up the other figures.
    loadDetail(chosen);
  }
  await new Promise((wake) => setTimeout(wake, POLL_MS));
}
