// The log on the Run page. It holds no connection: each live update lists the run's logs with their sizes, and the
// view then requests the bytes past its offset. Thus it also resumes after any outage.
import { morphNode } from "./morph.js";
import { sendRequest } from "./request.js";
import { TerminalDecoder } from "./terminal.js";

const TAIL_BYTES = 256 << 10, MAX_LENGTH = 1 << 20;
// Text is kept in blocks of about this length, so that new output lays out only the last one again.
const BLOCK_LENGTH = 16 << 10;

const byId = (id) => document.getElementById(id);

// LogText is the scrolling text. It follows new output unless the reader has scrolled up.
class LogText {
  #pre = byId("log");
  #follow = byId("follow");
  #lastLine = this.#pre.appendChild(document.createElement("span"));
  #length = 0;
  #scrollTop = 0;

  constructor(onFollow) {
    this.#pre.addEventListener("scroll", () => {
      this.#detectScrolling();
      if (this.isFull && this.#follow.checked) onFollow();
    });
    this.#follow.addEventListener("change", () => {
      this.#scrollIfFollowing();
      onFollow();
    });
  }

  get isFull() { return this.#length >= MAX_LENGTH; }

  // isPaused is true when more output would remove text that the reader may be looking at.
  get isPaused() { return this.isFull && !this.#follow.checked; }

  // append adds complete lines, and replaces the unfinished last line.
  append(lines, lastLine = "") {
    this.#detectScrolling(); // the scroll event may still be pending
    for (let start = 0, end; start < lines.length; start = end) {
      end = lines.indexOf("\n", start + BLOCK_LENGTH) + 1 || lines.length;
      this.#getOpenBlock().firstChild.appendData(lines.slice(start, end));
    }
    this.#length += lines.length;
    if (this.#lastLine.textContent !== lastLine) this.#lastLine.textContent = lastLine;
    while (this.#follow.checked && this.#length - this.#pre.firstChild.textContent.length >= MAX_LENGTH) {
      this.#length -= this.#pre.firstChild.textContent.length;
      this.#pre.firstChild.remove();
      byId("log-truncated").hidden = false;
    }
    this.#scrollIfFollowing();
  }

  #getOpenBlock() {
    const last = this.#lastLine.previousSibling;
    if (last?.firstChild.length < BLOCK_LENGTH) return last;
    const block = this.#pre.insertBefore(document.createElement("span"), this.#lastLine);
    block.appendChild(new Text());
    return block;
  }

  #detectScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#pre;
    if (scrollTop !== this.#scrollTop) this.#follow.checked = scrollHeight - scrollTop - clientHeight < 2;
    this.#scrollTop = scrollTop;
  }

  #scrollIfFollowing() {
    if (this.#follow.checked) this.#pre.scrollTop = this.#pre.scrollHeight;
    this.#scrollTop = this.#pre.scrollTop;
  }
}

// parseLogs returns the logs that a page lists, oldest first.
function parseLogs(page) {
  return [...page.querySelectorAll("#log-tools [data-id]")].map(({ dataset, ariaCurrent }) => ({
    ...dataset, size: Number(dataset.size), started: Number(dataset.started), isSelected: ariaCurrent === "true",
    isComplete: dataset.complete === "true",
  }));
}

// LogView reads one log into a LogText, and then each later one, unless the address selects one.
class LogView {
  root = byId("log-view");
  #text = new LogText(() => this.#read());
  #pinnedId = new URLSearchParams(location.search).get("log");
  #logs = [];
  #log; // the one being read, as it was last listed
  #offset = 0;
  #decoder = new TerminalDecoder();
  #skipsPartialLine = false;
  #isReading = false;

  get hasLog() { return Boolean(this.#log); }

  update(page) {
    this.#logs = parseLogs(page);
    // Without the log or a successor, the page's controls would describe other text than is shown.
    const isLost = this.#log && !this.#findListed() && !this.#findNext();
    if (!isLost && page !== document) morphNode(byId("log-tools"), page.getElementById("log-tools"));
    this.#log ??= this.#logs.find((log) => log.isSelected);
    byId("log-output").hidden = !this.#log;
    if (this.#log) this.#read();
  }

  #findListed() { return this.#logs.find(({ id }) => id === this.#log.id); }

  #findNext() {
    if (this.#log.id === this.#pinnedId) return undefined;
    return this.#logs.find(({ id }) => id === this.#pinnedId) ?? this.#logs.find(({ started }) => started > this.#log.started);
  }

  async #read() {
    if (this.#isReading) return;
    this.#isReading = true;
    const status = await this.#readLogs().catch((error) => `The log cannot be read: ${error.message.replace(/\.?\s*$/, "")}. The next update tries again.`);
    this.#isReading = false;
    if (byId("log-status").textContent !== status) byId("log-status").textContent = status;
  }

  // readLogs reads all listed output, and returns the status to show.
  async #readLogs() {
    for (;;) {
      const listed = this.#findListed();
      this.#log = listed ?? this.#log;
      if (listed?.size > this.#offset) {
        if (this.#text.isPaused) return "There is more output. Scroll to the end or select Follow to see it.";
        if (await this.#readRemainder()) continue;
        return "";
      }
      const next = this.#findNext(), isFinished = this.#log.isComplete && this.#offset >= this.#log.size;
      if (next || isFinished) this.#text.append(this.#decoder.flush());
      if (!next) return listed ? "" : "This log is unavailable. Its text stays, and following resumes when it is available again.";
      if (!isFinished) this.#text.append("[The end of this log is missing here.]\n");
      this.#text.append(`\n[${next.heading}]\n`);
      [this.#log, this.#offset] = [next, 0];
    }
  }

  // readRemainder reads from the offset to the log's current end, and reports whether the offset has advanced.
  async #readRemainder() {
    if (this.#log.size - this.#offset > (this.#offset ? MAX_LENGTH : TAIL_BYTES)) this.#skipToTail();
    const startOffset = this.#offset;
    const response = await sendRequest(`${this.#log.url}&offset=${startOffset}`);
    if (!response.ok) {
      const isPlainText = response.headers.get("Content-Type")?.startsWith("text/plain"); // a proxy sends HTML
      throw new Error((isPlainText && await response.text()) || `the response has status ${response.status}`);
    }
    const reader = response.body.getReader();
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const bytes = this.#skipsPartialLine ? skipPartialLine(chunk.value) : chunk.value;
      this.#skipsPartialLine = false;
      this.#offset += chunk.value.length;
      this.#text.append(this.#decoder.decode(bytes), this.#decoder.line);
    }
    return this.#offset > startOffset;
  }

  #skipToTail() {
    const offset = this.#log.size - TAIL_BYTES;
    this.#text.append(`${this.#decoder.flush()}[About ${Math.ceil((offset - this.#offset) / 1024)} KiB are omitted here.]\n`);
    byId("log-truncated").hidden = false;
    [this.#offset, this.#skipsPartialLine] = [offset, true];
  }
}

// skipPartialLine returns bytes from their first line start or, if they are one line, from their first UTF-8 character.
function skipPartialLine(bytes) {
  const lineStart = bytes.subarray(0, -1).indexOf(0x0a) + 1;
  return bytes.subarray(lineStart || Math.max(0, bytes.findIndex((byte) => (byte & 0xc0) !== 0x80)));
}

let view;

function updateView(page) {
  const isNew = view?.root !== byId("log-view");
  if (isNew) view = byId("log-view") && new LogView();
  view?.update(isNew ? document : page); // morphNode has moved a new view out of page
}

document.addEventListener("pageupdate", ({ detail }) => updateView(detail));
document.addEventListener("pageerror", (event) => view?.hasLog && event.preventDefault());
updateView(document);
