// Transcribing a file.

import { ServerError, events, request, throwBroken } from "./api.js";

/** Each segment goes to `onSegment`. It gives the last event, with subtitles and any warnings. */
export async function transcribe(file, model, signal, onSegment) {
  // To fetch, a folder or a file that is gone is an error of the network.
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error("it is a folder, or cannot be read");
  });
  const body = new FormData();
  body.set("model", model);
  body.set("stream", "true");
  body.set("include[]", "subtitles");
  body.set("file", file);
  const response = await request("v1/audio/transcriptions", { method: "POST", body, signal });
  for await (const event of events(response)) {
    signal.throwIfAborted();
    if (event.type === "error") throw new ServerError(event.error.message, response.status);
    if (event.type === "transcript.text.done") return event;
    if (event.delta) onSegment(event);
  }
  throwBroken();
}
