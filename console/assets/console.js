// The controls of every page: keyboard navigation, the namespace menu, forms, copy buttons and the time zone.

const byId = (id) => document.getElementById(id);

// A grid or a strip is one stop for Tab; the arrow keys move inside it.
function updateTabStops() {
  for (const group of document.querySelectorAll("[data-keys]")) {
    const marks = [...group.querySelectorAll("a.mark")];
    const newest = [...(group.tHead ?? group).querySelectorAll("a.mark")].at(-1);
    const stop = marks.includes(document.activeElement) ? document.activeElement : newest;
    for (const mark of marks) mark.tabIndex = mark === stop ? 0 : -1;
  }
}

function findAdjacentMark(mark, key) {
  const across = { ArrowLeft: -1, ArrowRight: 1 }[key] ?? 0, down = { ArrowUp: -1, ArrowDown: 1 }[key] ?? 0;
  const grid = mark.closest("table[data-keys]");
  if (!across && !down) return null;
  if (!grid) return across < 0 ? mark.previousElementSibling : across > 0 ? mark.nextElementSibling : null;
  let row = mark.closest("tr").rowIndex, column = mark.parentElement.cellIndex;
  for (let cell; (cell = grid.rows[(row += down)]?.cells[(column += across)]); ) {
    if (cell.querySelector(".mark")) return cell.querySelector(".mark");
  }
  return null;
}

document.addEventListener("keydown", (event) => {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const search = event.key === "/" && !event.target.matches("input") && byId("search");
  const next = search || (event.target.matches("a.mark") && findAdjacentMark(event.target, event.key));
  if (next) {
    event.preventDefault();
    next.focus();
    updateTabStops();
  }
});

const findOpenMenu = () => document.querySelector(".menu[open]");

document.addEventListener("keydown", ({ key }) => {
  const menu = findOpenMenu();
  if (key !== "Escape" || !menu) return;
  menu.open = false;
  menu.querySelector("summary").focus();
});

for (const type of ["click", "focusin"]) {
  document.addEventListener(type, ({ target }) => {
    const menu = findOpenMenu();
    if (menu && !menu.contains(target)) menu.open = false;
  });
}

// After Back or Forward, a browser restores what was typed, which is not what the page's address selects.
function resetControls() {
  for (const form of document.forms) form.reset();
  findOpenMenu()?.removeAttribute("open");
}

addEventListener("pageshow", ({ persisted }) => {
  // Chromium restores the values after this event.
  if (persisted || performance.getEntriesByType("navigation")[0]?.type === "back_forward") setTimeout(resetControls);
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  const code = target.previousElementSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    target.textContent = "Copied";
  } catch { // over plain HTTP, the clipboard API exists only on loopback
    getSelection().selectAllChildren(code);
    target.textContent = "Selected";
  }
  byId("announcement").textContent = target.textContent;
  await new Promise((resolve) => setTimeout(resolve, 1500));
  target.textContent = "Copy";
  byId("announcement").textContent = "";
});

function initZoneLink() {
  const url = new URL(location.href), browserZone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const current = url.searchParams.get("zone") ?? "UTC", other = current === "UTC" ? browserZone : "UTC";
  url.searchParams.set("zone", other);
  Object.assign(byId("zone"), { href: url.search, textContent: `Show ${other}`, hidden: other === current });
}

initZoneLink();
updateTabStops();
document.addEventListener("pageupdate", updateTabStops);
