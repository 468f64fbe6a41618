// Fetches the page again each second, and changes only what differs, so that selections, tooltips
// and scrolling survive. The controller renders and escapes all the HTML.
"use strict";

const PERIOD_MS = 1000, PATIENCE_MS = 15000;
const byId = (id) => document.getElementById(id);
const chosenJob = () => new URLSearchParams(location.hash.slice(1)).get("job");
const picking = document.head.appendChild(document.createElement("style"));
let pointedAt = null;

function mend(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (!old.attributes) return void (old.nodeValue = fresh.nodeValue);
  if (old.hasAttribute("data-kept")) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  mendChildren(old, fresh);
}

function mendChildren(old, fresh) {
  const olds = [...old.childNodes], news = [...fresh.childNodes];
  news.forEach((node, i) => (olds[i] ? mend(olds[i], node) : old.append(node)));
  olds.slice(news.length).forEach((node) => node.remove());
}

async function read(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Fades all of the drawing but the row under the pointer, or else the chosen job.
function pick() {
  const source = pointedAt?.isConnected ? pointedAt : byId("job")?.firstElementChild;
  const shapes = source?.dataset.shapes?.split(" ").filter(Boolean).map((n) => `.s${n}`);
  const rules = shapes?.length
    ? `main svg { --shade: 0.22 } ${shapes} { --shade: 1; --picked: 1; stroke-width: 3.2 }`
    : "";
  const link = chosenJob() ? `a[data-job="${CSS.escape(chosenJob())}"] { font-weight: 700 }` : "";
  if (picking.textContent !== rules + link) picking.textContent = rules + link;
}

async function showJob() {
  const name = chosenJob();
  const part = name ? (await read(`job?${new URLSearchParams({ name })}`)).body : new Text();
  if (name === chosenJob() && byId("job")) mendChildren(byId("job"), part);
  pick();
}

async function refresh() {
  if (!document.hidden && !byId("paused").checked) {
    try {
      const fresh = await read(location.pathname);
      mend(document.querySelector("main"), fresh.querySelector("main"));
      document.title = fresh.title;
      await showJob();
      document.body.classList.remove("lost");
    } catch {
      document.body.classList.add("lost");
    }
  }
  setTimeout(refresh, PERIOD_MS);
}

addEventListener("hashchange", showJob);
addEventListener("pointerover", (event) => {
  pointedAt = event.target.closest("tr[data-shapes]");
  pick();
});
addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams(new FormData(event.target));
});
refresh();
