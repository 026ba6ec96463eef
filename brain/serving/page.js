"use strict";

const PAGE = 50;
const REFRESH_MS = 5000;
const $ = (selector) => document.querySelector(selector);
const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const chosenId = () => decodeURIComponent(location.hash.slice(1));
const pathOf = (id) => `runs/${encodeURIComponent(id)}`;
let listed = [];

// Control characters and marks that reorder text are spelt out, so that nothing is disguised.
const visible = (text) =>
  text.replace(
    /(?![\t\n]|\r\n)[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu,
    (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

// Texts go in as text nodes, never as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.map((each) => (typeof each === "string" ? visible(each) : each)));
  return element;
}

async function call(path, body) {
  const headers = { "content-type": "application/json" };
  if (sessionStorage.token) headers.authorization = `Bearer ${sessionStorage.token}`;
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body });
  const locked = response.status === 401;
  $("#sign-in").hidden = !locked;
  $("main").hidden = locked;
  if (locked) {
    const tried = sessionStorage.token;
    sessionStorage.removeItem("token");
    throw new Error(tried ? "That is not the reviewer token." : "");
  }
  const data = await response.json();
  if (!response.ok) throw new Error(data.error.message);
  return data;
}

function tell(problem) {
  $("#problem").textContent = visible(problem);
  $("#problem").hidden = !problem;
}

const reporting = (work) => async (event) => {
  event?.preventDefault();
  tell("");
  await work().catch((error) => tell(error.message));
};

function about(run) {
  const tags = Object.entries(run.tags).map(([name, value]) => `${name}: ${value}`);
  const status = run.status === "suspended" ? "waiting" : run.status;
  const when = new Date(run.created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return [status, when, ...tags].join(" · ");
}

async function list(before) {
  const status = $("#status").value;
  const query = new URLSearchParams({ ...(status && { status }), ...(before && { before }) });
  const { runs } = await call(`runs?limit=${PAGE}&${query}`);
  if (status !== $("#status").value) return;
  const all = before ? [...listed, ...runs] : runs;
  $("#older").hidden = runs.length < PAGE;
  if (all.length && JSON.stringify(all) === JSON.stringify(listed)) return; // keeps the focus
  listed = all;
  drawList();
}

function drawList() {
  const rows = listed.map((run) =>
    make(
      "button",
      { onclick: () => (location.hash = encodeURIComponent(run.id)), ariaCurrent: run.id === chosenId() },
      make("span", {}, run.task.slice(0, 200) || "(no text)"),
      make("small", {}, about(run)),
    ),
  );
  const none = $("#status").value === "suspended" ? "Nothing waits." : "There are no such runs.";
  $("#runs").replaceChildren(...(rows.length ? rows : [make("p", { className: "empty" }, none)]));
}

async function show() {
  drawList();
  const id = chosenId();
  $("#run").replaceChildren();
  if (id) drawRun(await call(`${pathOf(id)}?view`));
}

function drawRun(run) {
  if (run.id !== chosenId()) return;
  const goOn = make("button", { onclick: reporting(() => send(run, "{}")) }, "Go on with this run");
  $("#run").replaceChildren(
    make("h2", {}, run.task),
    make("small", {}, `${about(run)} · ${run.id}`),
    ...run.pending.map((question) => questionBox(run, question)),
    ...(run.can_go_on ? [goOn] : []),
    make("div", { innerHTML: run.html }), // the server has escaped every text in it
  );
}

// A decision is put together as JSON text, so that long numbers in it are not rounded.
async function send(run, answers) {
  const by = JSON.stringify($("#by").value.trim() || null);
  const controls = document.querySelectorAll("#run button");
  controls.forEach((each) => (each.disabled = true));
  try {
    drawRun(await call(`${pathOf(run.id)}/answers?view`, `{"answers": ${answers}, "by": ${by}}`));
  } finally {
    controls.forEach((each) => (each.disabled = false));
  }
  await list();
}

function checkedJson(text) {
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`The arguments are not JSON: ${error.message}`);
  }
  return text;
}

function questionBox(run, question) {
  const draft = run.drafts[question.id];
  const controls = make("div", {});
  const decide = (decision) => send(run, `{${JSON.stringify(question.id)}: ${decision}}`);
  const button = (label, className, work) =>
    make("button", { className, onclick: reporting(work) }, label);

  function write(label, value, decisionFrom) {
    const box = make("textarea", { value, rows: Math.min(value.split("\n").length + 2, 20) });
    controls.replaceChildren(
      make("label", {}, label, box),
      button("Send", "approve", async () => decide(decisionFrom(box.value))),
      ...(question.choices ? [button("Back", "", async () => offer())] : []),
    );
    return box;
  }

  async function choose(name, field) {
    const start = `{"decision": ${JSON.stringify(name)}`;
    if (!field) return decide(`${start}}`);
    const encode = field === "arguments" ? checkedJson : JSON.stringify;
    const decisionFrom = (text) => `${start}, ${JSON.stringify(field)}: ${encode(text)}}`;
    write(capital(field), name === "edit" ? draft : "", decisionFrom).focus();
  }

  function offer() {
    const choices = Object.entries(question.choices);
    controls.replaceChildren(
      ...choices.map(([name, field]) =>
        button(capital(name), ["approve", "reject"].includes(name) ? name : "", () => choose(name, field)),
      ),
    );
  }

  if (question.choices) offer();
  else write("Your answer", "", JSON.stringify);
  const shown = draft ? [make("pre", {}, draft)] : [];
  return make("fieldset", {}, make("h3", {}, question.question), ...shown, controls);
}

// A link may carry the token, as #token=..., which a browser does not send to the server.
// A run's id cannot be taken for one, since any "=" in it is encoded.
function takeToken() {
  const [, token] = location.hash.match(/^#token=(.*)/) ?? [];
  if (token === undefined) return false;
  history.replaceState(null, "", location.pathname + location.search);
  sessionStorage.token = decodeURIComponent(token);
  return true;
}

async function start() {
  await list();
  if (!chosenId() && listed.length) history.replaceState(null, "", `#${encodeURIComponent(listed[0].id)}`);
  await show();
}

$("#by").value = localStorage.reviewer ?? "";
$("#by").oninput = () => (localStorage.reviewer = $("#by").value);
$("#status").onchange = reporting(() => list());
$("#older").onclick = reporting(() => list(listed.at(-1).id));
$("#sign-in").onsubmit = reporting(() => {
  sessionStorage.token = $("#token").value.trim();
  $("#token").value = "";
  return start();
});
window.onhashchange = reporting(() => (takeToken() ? start() : show()));
setInterval(() => {
  if (document.hidden || $("main").hidden || listed.length > PAGE) return;
  list().catch((error) => tell(error.message));
}, REFRESH_MS);
reporting(async () => {
  takeToken();
  await start();
})();
