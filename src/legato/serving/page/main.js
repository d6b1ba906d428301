// The controls. One job runs at a time, a file or the microphone, and a new one aborts the last.

import { ServerError } from "./api.js";
import { Microphone } from "./microphone.js";
import { caption } from "./realtime.js";
import { Result, setStatus } from "./result.js";
import * as server from "./server.js";
import { transcribe } from "./upload.js";

const fileInput = document.querySelector("#file");
const microphoneButton = document.querySelector("#microphone");
const cancelButton = document.querySelector("#cancel");
const errorNotice = document.querySelector("#error");
const warningNotice = document.querySelector("#warning");

/** The AbortController of the latest job. */
let job = null;
/** The microphone, while it is heard. */
let listening = null;

/** `work` is given a signal, and changes nothing on the page once that is aborted. */
async function run(failure, work) {
  abort();
  const { signal } = (job = new AbortController());
  errorNotice.textContent = warningNotice.textContent = "";
  try {
    await work(signal);
  } catch (error) {
    if (signal.aborted) return;
    errorNotice.textContent = `${failure}: ${clause(error.message)}.`;
    if (error instanceof ServerError) server.check();
    if (isRunning()) setStatus("Stopped by an error.");
  }
  if (!signal.aborted) showRunning(false);
}

/** Without its full stop, or the names that the server has for an upload. */
function clause(message) {
  return message.replace(/^(file: )?(audio(\.\w+)?: )?|\.$/g, "");
}

function abort() {
  job?.abort();
  if (isRunning()) setStatus("Cancelled.");
  showRunning(false);
}

function isRunning() {
  return listening !== null || !cancelButton.hidden;
}

/** The microphone's own button stops it, so it needs no other. */
function showRunning(canCancel, microphone = null) {
  // A button that is hidden would lose the keyboard's place.
  if (!canCancel && document.activeElement === cancelButton) document.querySelector("h2").focus();
  cancelButton.hidden = !canCancel;
  listening = microphone;
  microphoneButton.textContent = listening ? "Stop captions" : "Start captions";
  document.body.classList.toggle("busy", canCancel);
  document.body.classList.toggle("listening", listening !== null);
}

async function transcribeFile(file, signal) {
  const stem = file.name.replace(/(?<=.)\.[^.]*$/, "");
  const result = new Result({ title: file.name, stem, isLive: false });
  setStatus("Transcribing…");
  showRunning(true);
  const { srt, vtt, warnings } = await transcribe(file, server.model(), signal, (segment) => {
    result.add(segment.delta, segment.start, segment.channel);
    result.transcript.endLine();
  });
  signal.throwIfAborted();
  result.finish({ srt, vtt });
  const notes = warnings?.map((text) => `Part of the file may be missing: ${clause(text)}.`);
  warningNotice.textContent = notes?.join("\n") ?? "";
}

async function captionMicrophone(signal) {
  const microphone = await Microphone.open();
  // Not before a session has begun, so that a refusal leaves the last transcript as it is.
  let result = null;
  try {
    await caption(microphone, server.model(), signal, {
      listening() {
        result = new Result({ title: "Microphone", stem: "captions", isLive: true });
        setStatus("Listening…");
        showRunning(false, microphone);
      },
      finishing() {
        setStatus("Waiting for the last words…");
        showRunning(true);
      },
      text: (text, start) => result.add(text, start),
      partial: (text) => result.transcript.setPartial(text),
      turnEnd: () => result.transcript.endLine(),
    });
    result.finish();
  } finally {
    microphone.release();
    result?.transcript.endLine();
  }
}

function take(files) {
  if (files.length > 1) {
    errorNotice.textContent = "Drop one file at a time.";
  } else if (!server.isReady()) {
    errorNotice.textContent = "The server is not ready for a file yet.";
  } else if (files.length) {
    const [file] = files;
    run("The file could not be transcribed", (signal) => transcribeFile(file, signal));
  }
}

document.querySelector("#choose").addEventListener("click", () => fileInput.click());
cancelButton.addEventListener("click", abort);

fileInput.addEventListener("change", () => {
  take(fileInput.files);
  // Or the same file could not be chosen again.
  fileInput.value = "";
});

microphoneButton.addEventListener("click", () => {
  if (listening) listening.stop();
  else run("Captions failed", captionMicrophone);
});

// The whole window takes a file, since the browser would otherwise leave the page to play it.
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dragging", type === "dragover");
    if (type === "drop") take(event.dataTransfer.files);
  });
}

server.check();
