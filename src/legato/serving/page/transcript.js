// The lines of a transcript. Text enters the document only through textContent.

const template = document.querySelector("#line").content.firstElementChild;
// A reader who is no further than this from the end is following the captions.
const FOLLOWING_PIXELS = 40;

export class Transcript {
  #element;
  #isLive;
  #lines = [];
  #channels = new Set();
  /** The last line, while text may be added to it. */
  #open = null;
  #partial = document.createElement("span");

  /** It replaces what `element` shows. Live text is kept in view, and read by a screen reader. */
  constructor(element, isLive) {
    this.#element = element;
    this.#isLive = isLive;
    this.#partial.className = "partial";
    this.#partial.setAttribute("aria-hidden", "true");
    element.setAttribute("aria-live", isLive ? "polite" : "off");
    element.classList.remove("has-channels");
    element.replaceChildren();
  }

  get isEmpty() {
    return this.#lines.length === 0;
  }

  /** Of a file, as the server's "txt" has it. Of captions, a line for each turn. */
  get text() {
    const parts = this.#lines.map(({ text, channel }, index, lines) => {
      const isLabelled = this.#channels.size > 1 && channel !== lines[index - 1]?.channel;
      return isLabelled ? ` [${channelName(channel)}] ${text.trimStart()}` : text;
    });
    return parts.join(this.#isLive ? "\n" : "").trim();
  }

  /** Final text. It takes the place of the partial text, and may start a line. */
  add(text, start, channel = null) {
    this.#following(() => {
      const line = (this.#open ??= this.#newLine());
      if (!line.text) {
        line.channel = channel;
        line.element.querySelector("time").textContent = clock(start);
        line.element.querySelector(".channel").textContent = channelName(channel);
        this.#lines.push(line);
        this.#channels.add(channel);
        this.#element.classList.toggle("has-channels", this.#channels.size > 1);
      }
      line.text += text;
      // A node of its own, so that a screen reader says only what is new.
      const words = document.createElement("span");
      words.textContent = text;
      line.element.querySelector(".text").append(words);
      this.#partial.remove();
    });
  }

  /** Text that may yet change. */
  setPartial(text) {
    if (!text) return this.#partial.remove();
    this.#following(() => {
      this.#partial.textContent = text;
      this.#open ??= this.#newLine();
      this.#open.element.querySelector("p").append(this.#partial);
    });
  }

  endLine() {
    if (this.#open && !this.#open.text) this.#open.element.remove();
    this.#partial.remove();
    this.#open = null;
  }

  #newLine() {
    return { text: "", element: this.#element.appendChild(template.cloneNode(true)) };
  }

  #following(change) {
    const box = this.#element;
    const follows =
      this.#isLive && box.scrollHeight - box.scrollTop - box.clientHeight < FOLLOWING_PIXELS;
    change();
    if (follows) box.scrollTop = box.scrollHeight;
  }
}

function channelName(channel) {
  return channel === null ? "" : `ch ${channel}`;
}

/** Such as 0:07, or 1:02:03. */
function clock(seconds) {
  const [hours, minutes, rest] = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  const padded = (number) => String(number).padStart(2, "0");
  return `${hours ? `${hours}:${padded(minutes)}` : minutes}:${padded(rest)}`;
}
