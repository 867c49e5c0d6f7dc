// Scrolls a graph to its focus node: the failed or running step, or the job at the center.

// The node that was last scrolled to, and the position and the width of the view at that time.
let last = { left: 0, top: 0 };

// scrollToFocus follows a new focus node, unless the user has scrolled since. It always follows a change of width.
function scrollToFocus() {
  const view = document.getElementById("graph-view"), node = view?.querySelector("[data-focus]");
  if (!node) return;
  const isResized = last.width && last.width !== view.offsetWidth;
  const hasUserScrolled = Math.abs(view.scrollLeft - last.left) + Math.abs(view.scrollTop - last.top) > 1;
  if (!isResized && (node.id === last.id || hasUserScrolled)) return;
  const box = node.getBoundingClientRect(), frame = view.getBoundingClientRect();
  view.scrollLeft += box.left - frame.left - Math.max(0, view.clientWidth - box.width) / 2;
  view.scrollTop += box.top - frame.top - 90; // near the top, since the view may extend below the window
  last = { id: node.id, left: view.scrollLeft, top: view.scrollTop, width: view.offsetWidth };
}

// revealFailure scrolls a newly opened page by the least distance that shows the failed step.
function revealFailure() {
  const node = document.querySelector("[data-focus].failure-source");
  if (!node || location.hash || performance.getEntriesByType("navigation")[0]?.type !== "navigate") return;
  scrollBy(0, Math.max(0, node.getBoundingClientRect().bottom + 16 - innerHeight));
}

scrollToFocus();
revealFailure();
document.addEventListener("pageupdate", scrollToFocus);
new ResizeObserver(scrollToFocus).observe(document.getElementById("main"));
