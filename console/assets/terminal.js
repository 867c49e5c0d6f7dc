// Conversion of a program's terminal output to plain text. The syntax of the sequences is that of ECMA-48.

// A longer line is wrapped, and a longer unterminated sequence is shown as text.
const MAX_PENDING_LENGTH = 64 << 10;

// The alternatives are a control sequence (CSI), a control string (OSC, DCS, SOS, PM or APC), any other escape
// sequence, and a control character other than tab.
const CONTROL = /(\x1b\[[0-?]*[ -/]*[@-~]|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|[\0-\x08\n-\x1f\x7f-\x9f])/;
const INCOMPLETE_SEQUENCE = /\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\x07\x1b\n]*\x1b?|[ -/]*)$/;

const LINE_FEED = /^[\n\v\f]$/;
const MOVE_TO_FIRST_COLUMN = /^(?:\r|\x1b\[[01]?G)$/;
const MOVE_TO_OTHER_LINE = /^\x1b\[[\d;]*[ABEFHdf]$/;
const MOVE_RIGHT = /^\x1b\[\d*[CG]$/;

// TerminalDecoder decodes a stream, in which a chunk may end inside a character, a sequence or a line.
export class TerminalDecoder {
  // line is the unfinished last line, which later output can replace.
  line = "";
  #textDecoder = new TextDecoder();
  #incompleteSequence = "";
  // After a carriage return, the next text replaces the whole line, as a progress bar intends.
  #replacesLine = false;

  // decode returns the lines that bytes complete, each with its line feed.
  decode(bytes) {
    const text = this.#incompleteSequence + this.#textDecoder.decode(bytes, { stream: true });
    const suffix = INCOMPLETE_SEQUENCE.exec(text)?.[0] ?? "";
    this.#incompleteSequence = suffix.length > MAX_PENDING_LENGTH ? "" : suffix;
    return this.#interpret(text.slice(0, text.length - this.#incompleteSequence.length));
  }

  // flush ends the stream, and returns its remaining lines.
  flush() {
    const lines = this.#interpret(this.#incompleteSequence + this.#textDecoder.decode());
    this.#incompleteSequence = "";
    return this.line ? lines + this.#endLine() : lines;
  }

  #interpret(text) {
    let lines = "";
    for (const [index, token] of text.split(CONTROL).entries()) {
      if (index % 2 === 0) lines += this.#print(token);
      else if (LINE_FEED.test(token) || (this.line && MOVE_TO_OTHER_LINE.test(token))) lines += this.#endLine();
      else if (MOVE_TO_FIRST_COLUMN.test(token)) this.#replacesLine = true;
      else if (MOVE_RIGHT.test(token)) lines += this.#print(" ");
      else if (token === "\b") this.line = this.line.slice(0, this.line.slice(-2).codePointAt(0) > 0xffff ? -2 : -1);
    }
    return lines;
  }

  #print(text) {
    if (!text) return "";
    this.line = this.#replacesLine ? text : this.line + text;
    this.#replacesLine = false;
    return this.line.length > MAX_PENDING_LENGTH ? this.#endLine() : "";
  }

  #endLine() {
    const line = this.line + "\n";
    this.line = "";
    return line;
  }
}
