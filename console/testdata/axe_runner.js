// findViolations runs axe-core on the document, and returns a description of each rule that it violates.

// The contrast rule takes most of the time, so it checks each combination of class, font and colors once.
const checkedStyles = new Set();
axe.configure({ rules: [{ id: "color-contrast", selector: "[data-check-contrast]" }] });

function describeStyle(element) {
  const { color, fontSize, fontWeight } = getComputedStyle(element), layers = new Set();
  for (let ancestor = element; ancestor; ancestor = ancestor.parentElement) {
    const { backgroundColor, opacity } = getComputedStyle(ancestor);
    layers.add(`${backgroundColor} ${opacity}`);
  }
  return [element.tagName, element.getAttribute("class"), color, fontSize, fontWeight, ...layers].join();
}

async function findViolations(options) {
  for (const element of document.body.querySelectorAll("*")) {
    const hasText = element.matches("input, select") || [...element.childNodes].some((node) => node instanceof Text && /\w\w/.test(node.data));
    const style = hasText && element.checkVisibility() && describeStyle(element);
    if (element.toggleAttribute("data-check-contrast", style && !checkedStyles.has(style))) checkedStyles.add(style);
  }
  const { violations } = await axe.run({ resultTypes: ["violations"], preload: false, ...options });
  return violations.map(({ id, nodes }) => `\n${id} in ${nodes.length} elements, such as ${nodes[0].html}: ${nodes[0].failureSummary}`).join("");
}
