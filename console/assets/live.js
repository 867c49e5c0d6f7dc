// Live updates. After each, document receives the event "pageupdate", whose detail is the fetched document. A script
// can cancel the event "pageerror" to keep the content when the console answers with a client error, such as 404.
import { morphNode } from "./morph.js";
import { sendRequest } from "./request.js";

const POLL_INTERVAL_MS = 2000;
const SIGNED_OUT = "You are signed out: the console's token has changed, as a random one does at every restart. " +
  "Open the new sign-in link from the console's log in another tab, and this page resumes.";

const byId = (id) => document.getElementById(id);

// refreshPage updates the page, or returns the reason why it cannot.
async function refreshPage() {
  let response, html;
  try {
    response = await sendRequest(location.search);
    html = await response.text();
  } catch (error) {
    return `The console is unreachable (${error.message.replace(/\.$/, "")}). If it restarts on another port, open its new sign-in link.`;
  }
  if (response.status === 401) return SIGNED_OUT;
  const next = new DOMParser().parseFromString(html, "text/html");
  const main = next.querySelector("main[data-time]");
  if (!main) return `The console is unreachable (the response has status ${response.status}).`;
  morphNode(byId("connection"), next.getElementById("connection"));
  if (main.dataset.error && !byId("main").dataset.error) {
    const keepsContent = response.status >= 500 || !document.dispatchEvent(new Event("pageerror", { cancelable: true }));
    if (keepsContent) return `This page cannot be updated: ${main.dataset.error.replace(/\.$/, "")}.`;
  }
  for (const id of ["top", "main"]) morphNode(byId(id), next.getElementById(id));
  document.title = next.title;
  document.dispatchEvent(new CustomEvent("pageupdate", { detail: next }));
  return "";
}

function showOutage(reason) {
  const banner = byId("offline"), text = reason && `${reason} This page is from ${byId("main").dataset.time}.`;
  if (banner.textContent !== text) banner.textContent = text; // a screen reader announces every assignment
  banner.hidden = !reason;
  if (reason) showNotLive();
}

function showNotLive() {
  const indicator = document.querySelector(".live-indicator");
  indicator.classList.add("off");
  indicator.textContent = indicator.textContent.replace(/^Live/, "Not live");
}

let pollTimer, isPolling = false;

async function pollPage() {
  if (isPolling) return;
  clearTimeout(pollTimer);
  isPolling = true;
  try {
    if (!byId("live").checked) showNotLive();
    else if (!document.hidden) showOutage(await refreshPage());
  } finally {
    isPolling = false;
    pollTimer = setTimeout(pollPage, POLL_INTERVAL_MS);
  }
}

byId("live").parentElement.hidden = false;
byId("live").addEventListener("change", pollPage);
document.addEventListener("visibilitychange", pollPage);
pollTimer = setTimeout(pollPage, POLL_INTERVAL_MS);
