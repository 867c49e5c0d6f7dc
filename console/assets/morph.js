// In-place DOM updates.

// A form's property "id" is its input of that name, if it has one.
const getId = (node) => node.getAttribute?.("id");

// morphNode patches node to match next. It reuses elements, which preserves focus, scrolling and selection.
// An element with data-no-morph belongs to another script.
export function morphNode(node, next) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== next.data && !node.parentNode.matches(".copy")) node.data = next.data;
    return;
  }
  if (node.matches("[data-no-morph], form:focus-within")) return;
  for (const name of node.getAttributeNames()) {
    if (!next.hasAttribute(name) && name !== "open" && name !== "tabindex") node.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const expectedIds = new Set([...next.children].map((child) => getId(child)));
  const childrenById = new Map();
  for (const child of [...node.children].filter((child) => getId(child))) {
    if (expectedIds.has(getId(child))) childrenById.set(getId(child), child);
    else child.remove();
  }
  let at = node.firstChild;
  for (const child of [...next.childNodes]) {
    const same = getId(child) ? childrenById.get(getId(child)) : at?.nodeName === child.nodeName && !getId(at) && at;
    // Remove nodes without an id instead of moving same, which would lose the focus.
    while (same && at !== same && !getId(at)) {
      at = at.nextSibling;
      at.previousSibling.remove();
    }
    if (same && same === at) at = at.nextSibling;
    else node.insertBefore(same || child, at);
    if (same) morphNode(same, child);
  }
  while (at) {
    const rest = at.nextSibling;
    at.remove();
    at = rest;
  }
}
