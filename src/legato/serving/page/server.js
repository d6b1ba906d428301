// Whether the server can transcribe now, and with which model. It asks for the key if one is needed.

import * as api from "./api.js";

const RETRY_MS = 1000;
const WAITING = {
  warming_up: "The server is warming up. This page will be ready when it is.",
  stopping: "The server is stopping. This page will be ready when it is back.",
};
const UNREACHABLE = "The server cannot be reached. This page keeps trying.";
const NO_RECOGNIZER =
  "This server has no speech recogniser. Start it with one, such as " +
  "--model openai/whisper-tiny, and load this page again.";

const notice = document.querySelector("#server");
const sources = document.querySelector("#sources");
const models = document.querySelector("#model");
const keyForm = document.querySelector("#key-form");
const keyInput = document.querySelector("#key");

let retry;

export function isReady() {
  return !sources.disabled;
}

export function model() {
  return models.value;
}

/** Show the server's state, and go on asking while that may mend itself. */
export async function check() {
  const state = await currentState();
  clearTimeout(retry);
  if (state.mayPass) retry = setTimeout(check, RETRY_MS);
  // A screen reader would read the same text again.
  if (notice.textContent !== state.problem) notice.textContent = state.problem;
  sources.disabled = state.problem !== "";
  keyForm.hidden = !state.needsKey;
  if (state.needsKey) keyInput.focus();
  if (state.names) offer(state.names);
}

async function currentState() {
  const health = await api.health();
  if (health !== "ok") return { problem: WAITING[health] ?? UNREACHABLE, mayPass: true };
  try {
    const names = await api.recognizers();
    return { problem: names.length ? "" : NO_RECOGNIZER, names };
  } catch (error) {
    if (error.status !== 401) {
      return { problem: `The server gave no list of models: ${error.message}`, mayPass: true };
    }
    const problem = api.hasKey() ? "That API key is wrong." : "This server needs its API key.";
    return { problem, needsKey: true };
  }
}

function offer(names) {
  const chosen = model();
  models.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  document.querySelector("#model-choice").hidden = names.length < 2;
}

keyForm.addEventListener("submit", async (event) => {
  event.preventDefault();
  api.setKey(keyInput.value);
  keyInput.value = notice.textContent = "";
  await check();
  if (isReady()) sources.querySelector("button").focus();
});
