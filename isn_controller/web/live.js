// Fetches the page again each second, and changes only what differs, so that focus, selections,
// tooltips and scrolling survive. The controller renders and escapes all the HTML.
"use strict";

const PERIOD_MS = 1000, TYPING_MS = 150;
// The controller is said to be lost after the first, and asked again after the second.
const SILENCE_MS = 5000, PATIENCE_MS = 30000;
// The data's age is shown from the first, and unless paused the page turns grey at the second.
const AGED_SECONDS = 4, OLD_SECONDS = 15;

const byId = (id) => document.getElementById(id);
const picking = document.head.appendChild(document.createElement("style"));
let pointedAt = null;

// Changing the page in place.

// A row keeps its element while it has its key. Nodes with no key are matched in order.
const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

function mend(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!old.attributes) return void (old.nodeValue = fresh.nodeValue);
  if (old.hasAttribute("data-kept")) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  mendChildren(old, fresh);
}

function mendChildren(parent, fresh) {
  const unused = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const key = keyOf(node);
    if (!unused.has(key)) unused.set(key, []);
    unused.get(key).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const old = unused.get(keyOf(node))?.pop();
    if (old) mend(old, node);
    return old ?? node;
  });
  for (const nodes of unused.values()) nodes.forEach((node) => node.remove());
  // An element that is moved loses the focus, so the others move round the one that has it.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// If what had the focus has gone, the focus stays near it.
function replaceContent(parent, fresh) {
  const focused = document.activeElement, around = [];
  for (let node = focused; (node = node.parentElement?.closest("[tabindex]")); ) around.push(node);
  mendChildren(parent, fresh);
  if (focused.isConnected) return;
  const same = [...parent.querySelectorAll("li a")].find((link) => link.isEqualNode(focused));
  const near = around.find((node) => node.isConnected) ?? parent.querySelector("h2[tabindex]");
  (same?.checkVisibility() ? same : near)?.focus({ preventScroll: true });
}

// Asking the controller.

async function read(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// The two clocks may differ, so the data's age counts from when it came.
let cameAt = Date.now();
const stamp = () => document.querySelector("#clock time").dateTime;

function showAge() {
  const seconds = Math.floor((Date.now() - cameAt) / 1000);
  const age = seconds < 120 ? `${seconds} s` : `${Math.floor(seconds / 60)} min`;
  byId("age").textContent = seconds < AGED_SECONDS ? "" : `, ${age} ago`;
  document.body.classList.toggle("old", seconds >= OLD_SECONDS && !byId("paused").checked);
}

async function renew() {
  // A paused page still wants to know that the controller is there.
  if (byId("paused").checked) return read("healthz");
  const fresh = await read(location.pathname), before = stamp();
  if (byId("paused").checked) return;
  replaceContent(document.querySelector("main"), fresh.querySelector("main"));
  document.title = fresh.title;
  if (stamp() !== before) cameAt = Date.now();
  showAge();
  pick();
  if (!detailRequests) showDetail();
}

async function refresh() {
  if (!document.hidden) {
    const setLost = (isLost) => document.body.classList.toggle("lost", isLost);
    const silence = setTimeout(setLost, SILENCE_MS, true);
    setLost(await renew().then(() => false, () => true));
    clearTimeout(silence);
  }
  setTimeout(refresh, PERIOD_MS);
}

// The chosen job, host, switch or link. The address holds it: #job=NAME or #show=NAME.

let detailRequests = 0, shownUrl = null, opener = null;

function chosenUrl() {
  const chosen = new URLSearchParams(location.hash.slice(1));
  const [route, name] = chosen.has("job") ? ["job", chosen.get("job")] : ["place", chosen.get("show")];
  return name ? `${route}?${new URLSearchParams({ name })}` : null;
}

function notice(text) {
  const holder = document.createElement("div");
  Object.assign(holder.appendChild(document.createElement("p")), { className: "warning", textContent: text });
  return holder;
}

async function showDetail() {
  const url = chosenUrl();
  let part = document.createElement("div"), failed = false;
  if (url) {
    detailRequests++;
    part = await read(url).then((page) => page.body, () => (failed = true));
    detailRequests--;
  }
  if (url !== chosenUrl() || !byId("detail") || (failed && url === shownUrl)) return;
  if (failed) part = notice("This cannot be shown until the controller answers.");
  replaceContent(byId("detail"), part);
  shownUrl = failed ? null : url;
  pick();
}

async function choose() {
  if (!byId("detail")) return;
  const url = chosenUrl(), from = document.activeElement;
  if (url && !byId("detail").contains(from)) opener = from.closest("#search")?.elements.words ?? from;
  closeResults();
  await showDetail();
  if (url !== chosenUrl()) return;
  if (!url) return opener?.focus({ preventScroll: true });
  const heading = byId("detail")?.querySelector("h2, p");
  heading?.focus({ preventScroll: true });
  heading?.scrollIntoView({ block: "nearest" });
}

function go(hash) {
  if (hash === location.hash) choose();
  else if (hash) location.hash = hash;
  else {
    history.pushState(null, "", location.pathname); // an empty hash would scroll to the top
    choose();
  }
}

// Fades all of the drawing but the row that is pointed at, or else what is chosen.
function pick() {
  const source = pointedAt?.isConnected ? pointedAt : byId("detail")?.firstElementChild;
  const shapes = source?.dataset.shapes?.split(" ").filter(Boolean).map((n) => `.s${n}`);
  const edge = shapes?.length > 16 ? 0.3 : 1.2; // or a few cells would be hard to find
  const rules = shapes?.length
    ? `main svg { --shade: 0.22 } ${shapes} { --shade: 1; --picked: 1; stroke-width: 3.2; --edge: ${edge} }`
    : "";
  if (picking.textContent !== rules) picking.textContent = rules;
}

// The search.

let typing = 0, searches = 0;

function closeResults() {
  clearTimeout(typing);
  searches++;
  byId("results")?.replaceChildren();
}

// Gives the first result, unless another search has begun since.
async function search() {
  clearTimeout(typing);
  const words = byId("search").elements.words.value, own = ++searches;
  if (!words.trim()) return closeResults();
  const part = await read(`search?${new URLSearchParams({ name: words })}`).then(
    (page) => page.body,
    () => notice("The search needs the controller, which does not answer."),
  );
  if (own !== searches || !byId("results")) return;
  mendChildren(byId("results"), part);
  return byId("results").querySelector("a");
}

addEventListener("input", (event) => {
  if (!event.target.closest("#search")) return;
  clearTimeout(typing);
  typing = setTimeout(search, TYPING_MS);
});
addEventListener("submit", async (event) => {
  event.preventDefault();
  const first = await search();
  if (first) go(first.hash);
});

// The pointer and the keyboard.

addEventListener("hashchange", choose);
addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  const title = event.target.closest("svg :is(line, g, .cell)")?.querySelector("title");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    go(link.hash);
  } else if (title) {
    go(`#${new URLSearchParams({ show: title.textContent.split(" → ")[0] })}`);
  } else if (!event.target.closest("#search")) {
    closeResults();
  }
});
for (const type of ["pointerover", "focusin"]) {
  addEventListener(type, (event) => {
    pointedAt = event.target.closest(":is(tr, li)[data-shapes]");
    if (type === "focusin" && !event.target.closest("#search")) closeResults();
    pick();
  });
}
addEventListener("keydown", (event) => {
  const input = byId("search")?.elements.words;
  if (!input || event.ctrlKey || event.metaKey || event.altKey) return;
  const stops = [input, ...byId("results").querySelectorAll("a")], at = stops.indexOf(event.target);
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "/" && event.target !== input) {
    input.focus();
    input.select();
  } else if (step && at >= 0) {
    stops[at + step]?.focus();
  } else if (event.key === "Escape" && byId("results").hasChildNodes()) {
    input.focus();
    closeResults();
  } else if (event.key === "Escape" && chosenUrl()) {
    go("");
  } else {
    return;
  }
  event.preventDefault();
});

setInterval(showAge, PERIOD_MS);
setTimeout(refresh, PERIOD_MS);
if (chosenUrl()) choose();
