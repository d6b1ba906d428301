// The card with the transcript: its title and status, and copying and saving it.

import { Transcript } from "./transcript.js";

const card = document.querySelector("#result");
const status = document.querySelector("#status");
const copyButton = document.querySelector("#copy");
const saveButtons = document.querySelectorAll("[data-save]");
// A browser may read a file's URL well after the click, as when it asks where to save.
const URL_LIFETIME_MS = 60_000;

/** What the card shows now. */
let shown;

/** A new one takes the card over. Saved files are named `stem`, with their own endings. */
export class Result {
  #subtitles = {};

  constructor({ title, stem, isLive }) {
    shown = this;
    this.stem = stem;
    this.transcript = new Transcript(document.querySelector("#transcript"), isLive);
    document.querySelector("#title").textContent = title;
    for (const button of saveButtons) button.hidden = isLive && button.dataset.save !== "txt";
    card.hidden = false;
    this.#enableButtons();
  }

  add(text, start, channel) {
    this.transcript.add(text, start, channel);
    this.#enableButtons();
  }

  finish(subtitles = {}) {
    this.#subtitles = subtitles;
    this.#enableButtons();
    setStatus(this.transcript.isEmpty ? "No speech was found." : "Done.");
  }

  content(kind) {
    return kind === "txt" ? `${this.transcript.text}\n` : this.#subtitles[kind];
  }

  #enableButtons() {
    copyButton.disabled = this.transcript.isEmpty;
    for (const button of saveButtons) {
      const kind = button.dataset.save;
      button.disabled = this.transcript.isEmpty || !(kind === "txt" || kind in this.#subtitles);
    }
  }
}

export function setStatus(text) {
  status.textContent = text;
}

function save(kind) {
  const link = document.createElement("a");
  // With a text type, some browsers add ".txt" to the name.
  const file = new Blob([shown.content(kind)], { type: "application/octet-stream" });
  link.href = URL.createObjectURL(file);
  link.download = `${shown.stem}.${kind}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), URL_LIFETIME_MS);
}

async function copy() {
  try {
    await navigator.clipboard.writeText(shown.transcript.text);
    return true;
  } catch {
    // A page that came by plain HTTP from another machine has only the old way.
    document.oncopy = (event) => {
      event.clipboardData.setData("text/plain", shown.transcript.text);
      event.preventDefault();
    };
    const isCopied = document.execCommand("copy");
    document.oncopy = null;
    return isCopied;
  }
}

for (const button of saveButtons) button.addEventListener("click", () => save(button.dataset.save));

copyButton.addEventListener("click", async () => {
  copyButton.textContent = (await copy()) ? "Copied" : "Not allowed";
  setTimeout(() => (copyButton.textContent = "Copy"), 2000);
});
