// What the list and the run share: making elements, words for states, and calling the server.

const $ = (selector) => document.querySelector(selector);
const capital = (text) => (text === text.toLowerCase() ? text.charAt(0).toUpperCase() + text.slice(1) : text);

// Control characters, and marks that hide or reorder text, are spelt out, so nothing is disguised.
// Joiners and variation selectors stay after a character beyond ASCII, since scripts and emoji need them.
const HIDDEN = /(?![\t\n]|\r\n|(?<=[^\0-\x7f])[\u200c\u200d\ufe0e\ufe0f])[\p{Cc}\p{DI}\p{Zl}\p{Zp}]/gu;
const visible = (text) => text.replace(HIDDEN, (mark) => `\\u${mark.codePointAt(0).toString(16).padStart(4, "0")}`);

// `make("p.soft", {id: "a"}, "Text")`. Texts go in as text nodes, never as markup.
function make(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  const given = children.flat().filter(Boolean);
  element.append(...given.map((each) => (typeof each === "string" ? visible(each) : each)));
  return element;
}

// Give `parent` these children. One that it has already is not touched, and so keeps its focus.
function arrange(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

// Fill `parent` with what `draw` gives, unless it was last drawn from equal data.
function redraw(parent, data, draw) {
  const text = JSON.stringify(data);
  if (parent.drawnFrom === text) return;
  parent.drawnFrom = text;
  parent.replaceChildren(...draw().flat().filter(Boolean));
}

const asDate = (time) => new Date(typeof time === "number" ? Math.min(time, 2e11) * 1000 : time);
const dated = (time) => asDate(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

function lasting(seconds) {
  if (seconds < 60) return "under a minute";
  const [name, length] = seconds < 7200 ? ["min", 60] : seconds < 172_800 ? ["h", 3600] : ["d", 86_400];
  return `${Math.floor(seconds / length)} ${name}`;
}

// Each state's word and colour.
const NEEDS = { question: ["Question", "asks"], outcome: ["Unknown outcome", "warn"], failure: ["Failure", "bad"] };
const STATUSES = { suspended: ["Waiting", ""], done: ["Done", "good"], failed: ["Failed", "bad"] };
const CHOICES = {
  approve: ["Approved", "good"],
  always: ["Always allowed", "good"],
  edit: ["Edited", "warn"],
  reject: ["Rejected", "bad"],
  revise: ["Sent back", "warn"],
  retry: ["Tried again", "warn"],
  done: ["Marked as done", "good"],
  nothing: ["Marked as not done", ""],
  dismiss: ["Dismissed", ""],
  answer: ["Answered", "good"],
  expired: ["Expired", "warn"],
  undelivered: ["The client had left", ""],
};
const wordFor = (table, name) => (Object.hasOwn(table, name) ? table[name] : [capital(String(name)), ""]);
const badge = ([word, colour]) => make(`span.badge.${colour}`, {}, word);

function stateOf(run) {
  if (Object.hasOwn(NEEDS, run.needs)) return NEEDS[run.needs];
  return run.stop_reason === "rejected" ? CHOICES.reject : wordFor(STATUSES, run.status);
}

class SignedOut extends Error {
  message = "You are signed out.";
}

// The response to a GET, or to a POST of the JSON text `body`. Any failure is raised.
async function request(path, body) {
  const token = sessionStorage.token ?? "";
  if (!/^[!-~]+$/.test(token)) throw new SignedOut();
  const headers = { "content-type": "application/json", authorization: `Bearer ${token}` };
  const signal = AbortSignal.timeout(60_000);
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const said = await response.json().catch(() => null);
  if (said?.error?.code === "invalid_api_key") throw new SignedOut();
  const message = said?.error?.message ?? `The server answered with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const downloads = new Map();

function addressOf(file) {
  if (!downloads.has(file.sha256)) {
    const download = request(`files/${file.sha256}`).then(async (response) =>
      URL.createObjectURL(new Blob([await response.blob()], { type: file.media_type })),
    );
    download.catch(() => downloads.delete(file.sha256));
    downloads.set(file.sha256, download);
  }
  return downloads.get(file.sha256);
}

function forgetDownloads() {
  for (const download of downloads.values()) download.then(URL.revokeObjectURL, () => {});
  downloads.clear();
}

// A picture opens at its full size, and any other file is saved. An address is never loaded.
function fileButton(file) {
  if (file.url) return make("p.text.soft", {}, `Attached by address: ${file.url}`);
  const isPicture = file.media_type.startsWith("image/");
  const name = visible(file.name ?? (isPicture ? "Picture" : "File"));
  const button = make("button", { type: "button" }, isPicture ? make("img", { alt: name }) : `Save ${name}`);
  const fail = () => (button.textContent = `${name} could not be loaded`);
  if (isPicture) addressOf(file).then((src) => (button.firstChild.src = src), fail);
  button.onclick = () =>
    addressOf(file).then((address) => {
      if (!isPicture) return make("a", { href: address, download: name }).click();
      Object.assign($("#picture img"), { src: address, alt: name, className: "" });
      $("#picture").showModal();
    }, fail);
  return button;
}

const fileButtons = (files) => make("div.files", {}, files.map(fileButton));
$("#picture img").onclick = (event) => event.target.classList.toggle("whole");
