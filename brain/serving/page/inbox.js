// The list of runs, signing in, the keyboard, and keeping all of it up to date.

const PAGE = 50;
const LARGEST_PAGE = 500;
const REFRESH_MS = 1500;
const GROUPS = { any: "Needs a person", question: "Questions", outcome: "Unknown outcomes", failure: "Failures", all: "All runs" };
const MOST_COUNTED = 10_000;

let rows = new Map(); // the element of each listed run, by its id, in order
let wanted = PAGE;
let listings = 0;
let pane = null;

const group = () => $("#groups :checked").value;
const isPhone = () => matchMedia("(max-width: 800px)").matches;

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

function tell(problem) {
  $("#problem").textContent = visible(problem);
  $("#problem").hidden = !problem;
}

function query() {
  const isAll = group() === "all";
  const fields = new URLSearchParams(isAll ? { order: "newest" } : { order: "oldest", needs: group() });
  if (isAll && $("#status").value) fields.set("status", $("#status").value);
  if ($("#search").value.trim()) fields.set("search", $("#search").value);
  for (const tag of $("#tags").value.split(/,(?=[^,=]+=)/)) {
    const [, name, value] = tag.match(/^([^=]+)=(.+)$/s) ?? [];
    if (name) fields.set(`tag.${name.trim()}`, value.trim());
    else if (tag.trim()) fields.set("search", `${fields.get("search") ?? ""} ${tag}`); // it is half typed
  }
  return fields;
}

async function updateList() {
  const [number, fields, runs] = [++listings, query(), []];
  let page, limit;
  do {
    fields.set("limit", (limit = Math.min(wanted + 1 - runs.length, LARGEST_PAGE)));
    if (runs.length) fields.set(group() === "all" ? "before" : "after", runs.at(-1).id);
    page = await (await request(`runs?${fields}`)).json();
    runs.push(...page.runs);
  } while (page.runs.length === limit && runs.length <= wanted && number === listings);
  if (number !== listings) return;
  drawCounts(page.counts);
  drawList(runs.slice(0, wanted));
  $("#more").hidden = runs.length <= wanted;
  const isFiltered = [...fields.keys()].some((name) => /^(search|status|tag\.)/.test(name));
  const none = isFiltered || group() === "all" ? "No run matches." : "Nothing needs a person.";
  $("#empty").textContent = runs.length ? "" : group() in NEEDS && !isFiltered ? "There are none." : none;
}

function drawCounts(counts) {
  const numbers = Object.values(counts);
  const text = (some) => some.reduce((a, b) => a + b).toLocaleString() + (some.includes(MOST_COUNTED) ? "+" : "");
  for (const [name, count] of Object.entries(counts)) $(`#groups [value=${name}] ~ b`).textContent = text([count]);
  $("#groups [value=any] ~ b").textContent = text(numbers);
  document.title = numbers.some(Boolean) ? `(${text(numbers)}) Inbox` : "Inbox";
}

// The open run keeps its place though it no longer belongs in the list, so "next" starts from it.
function drawList(runs) {
  const entries = runs.map((run) => [run.id, drawRow(rows.get(run.id) ?? newRow(run.id), run)]);
  if (rows.has(pane?.id) && !pane.isGone && !runs.some((run) => run.id === pane.id)) {
    const later = new Set([...rows.keys()].slice([...rows.keys()].indexOf(pane.id)));
    const place = entries.findIndex(([id]) => later.has(id) || !rows.has(id));
    const row = rows.get(pane.id);
    if (pane.run) drawRow(row, { ...row.run, needs: pane.run.needs, status: pane.run.status, stop_reason: pane.run.stop_reason });
    row.classList.add("handled");
    entries.splice(place < 0 ? entries.length : place, 0, [pane.id, row]);
  }
  rows = new Map(entries);
  arrange($("#runs"), [...rows.values()]);
  markChosen();
}

const newRow = (id) => make("div.row", { role: "option", onclick: () => choose(id) });

function drawRow(row, run) {
  const [question] = run.pending;
  const age = lasting((Date.now() - asDate(run.created)) / 1000).replace("under a minute", "now");
  const tags = Object.entries(run.tags).map(([name, value]) => `${name}=${value}`);
  const decided = run.decisions.map(({ decision, by }) => wordFor(CHOICES, decision)[0] + (by ? ` by ${by}` : ""));
  const more = run.pending.length > 1 && `${run.pending.length} questions`;
  const below = [more, question && run.task.slice(0, 200), ...decided.slice(-3)].filter(Boolean).join(" · ");
  const title = (question?.question ?? run.task).slice(0, 200) || "(no text)";
  row.run = run;
  row.classList.remove("handled");
  redraw(row, [stateOf(run), age, tags, title, below], () => [
    make("div.line", {}, badge(stateOf(run)), make("span.soft.tags", {}, tags.join(" ")), make("time.soft", { title: dated(run.created) }, age)),
    make("p.title", {}, title),
    below && make("p.soft", {}, below),
  ]);
  return row;
}

// The whole list is one stop for the Tab key.
function markChosen() {
  const stop = rows.has(pane?.id) ? pane.id : rows.keys().next().value;
  for (const [id, row] of rows) Object.assign(row, { ariaSelected: id === pane?.id, tabIndex: id === stop ? 0 : -1 });
}

// A run's id is the address's fragment. On a phone, the browser's Back then leads to the list.
function choose(id) {
  history[isPhone() && !pane ? "pushState" : "replaceState"](null, "", id ? `#${encodeURIComponent(id)}` : "#");
  return reporting(openChosen);
}

async function openChosen() {
  const id = decoded(location.hash.slice(1));
  if (id === (pane?.id ?? "")) return;
  const left = rows.get(pane?.id);
  forgetDownloads();
  cardSizes.disconnect();
  pane = id ? new RunPane(id, { back: () => choose(""), filter: filterByTag, refresh }) : null;
  $("main").classList.toggle("is-open", Boolean(pane));
  $("#run").replaceChildren(...(pane?.parts ?? []));
  $("#run").scrollTop = 0;
  markChosen();
  if (!pane) left?.focus({ preventScroll: true });
  else if (isPhone()) $("#run").focus();
  await pane?.update();
}

function filterByTag(name, value) {
  $("#tags").value = `${name}=${value}`;
  if (isPhone()) choose("");
  return filter();
}

function filter() {
  $("#status").hidden = group() !== "all";
  wanted = PAGE;
  rows.delete(pane?.id);
  $("#scroller").scrollTop = 0;
  return reporting(updateList);
}

function showSignedIn(isSignedIn) {
  document.querySelectorAll(".signed-in").forEach((each) => (each.hidden = !isSignedIn));
  $("#sign-in").hidden = isSignedIn;
  if (!isSignedIn) $("#token").focus();
}

function signOut() {
  sessionStorage.removeItem("token");
  location.replace(location.pathname); // which leaves nothing of the runs in the page
}

// An error stays until the next call that succeeds.
async function reporting(work) {
  try {
    await work();
    tell("");
  } catch (error) {
    if (!(error instanceof SignedOut)) return tell(error.message);
    tell(sessionStorage.token === undefined ? "" : "That is not the reviewer token.");
    sessionStorage.removeItem("token");
    showSignedIn(false);
  }
}

const refresh = () =>
  reporting(async () => {
    await pane?.update();
    await updateList();
  });

// A link may carry the token, as #token=..., which a browser does not send to the server.
// A run's id cannot be taken for one, since any "=" in it is encoded.
const start = () =>
  reporting(async () => {
    const [, token] = location.hash.match(/^#token=(.*)/) ?? [];
    if (token !== undefined) {
      history.replaceState(null, "", location.pathname + location.search);
      sessionStorage.token = decoded(token);
    }
    await updateList();
    showSignedIn(true);
    await openChosen();
    if (!pane && rows.size && !isPhone()) await choose(rows.keys().next().value);
  });

// A slow list, such as a search of many runs, is asked for less often.
async function keepFresh() {
  const began = performance.now();
  if (!document.hidden && $("#sign-in").hidden) await ($("main").hidden ? start() : refresh());
  setTimeout(keepFresh, Math.min(30_000, Math.max(REFRESH_MS, 5 * (performance.now() - began))));
}

function move(step) {
  const ids = [...rows.keys()];
  const from = ids.findIndex((id) => (isPhone() ? rows.get(id) === document.activeElement : id === pane?.id));
  const id = ids[Math.max(0, Math.min(ids.length - 1, from + step))];
  if (id === undefined) return;
  if (!isPhone()) choose(id);
  rows.get(id).focus();
}

// No key decides anything by itself.
document.onkeydown = async (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || $("main").hidden || $("#picture").open) return;
  const isTyping = target.matches("input:not([type=radio]), textarea, select");
  const isInList = target.matches(".row");
  const steps = { ...(!isTyping && { j: 1, k: -1 }), ...(isInList && { ArrowDown: 1, ArrowUp: -1, End: Infinity, Home: -Infinity }) };
  if (Object.hasOwn(steps, key)) move(steps[key]);
  else if (key === "/" && !isTyping) $("#search").focus();
  else if (key === "Escape" && isPhone()) choose("");
  else if (key === "Escape" || (key === "Enter" && target.matches("[type=search]"))) $(".row[tabindex='0']")?.focus();
  else if (key === "Enter" && isInList) choose(target.run.id).then(() => pane?.focus());
  else return;
  event.preventDefault();
};

$("#groups").append(
  ...Object.entries(GROUPS).map(([value, name]) =>
    make("label", {}, make("input", { type: "radio", name: "group", value, checked: value === "any" }), `${name} `, make("b", {})),
  ),
);
let typing;
$("#filters").oninput = (event) => {
  clearTimeout(typing);
  typing = setTimeout(filter, event.target.type === "search" ? 250 : 0);
};
$("#more").onclick = () => {
  wanted += PAGE;
  reporting(updateList);
};
$("#by").value = localStorage.reviewer ?? "";
$("#by").oninput = () => (localStorage.reviewer = $("#by").value);
$("#sign-out").onclick = signOut;
$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("#token").value.trim();
  $("#token").value = "";
  start();
};
window.onhashchange = () => (location.hash.startsWith("#token=") ? start() : reporting(openChosen));
document.onvisibilitychange = () => {
  unsettle(); // the click that brings the window back decides nothing
  if (!document.hidden && !$("main").hidden) refresh();
};
start().then(() => setTimeout(keepFresh, REFRESH_MS));
