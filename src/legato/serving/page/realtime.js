// A transcription session of the Realtime API.

import { ServerError, realtimeSocket } from "./api.js";

const TRANSCRIPTION = "conversation.item.input_audio_transcription";
const NO_AUDIO = "input_audio_buffer_commit_empty";
const SERVICE_RESTART = 1012;

/** Until the text of the microphone's last piece has come. `on` is told how it goes. */
export async function caption(microphone, model, signal, on) {
  signal.throwIfAborted();
  const socket = realtimeSocket(model);
  const send = (type, fields) => socket.send(JSON.stringify({ type, ...fields }));
  const input = { format: { type: "audio/pcm", rate: microphone.rate } };
  let wasAccepted = false;

  function sendPiece(bytes, isLast) {
    if (socket.readyState !== WebSocket.OPEN) return;
    send("input_audio_buffer.append", { audio: btoa(String.fromCharCode.apply(null, bytes)) });
    if (!isLast) return;
    send("input_audio_buffer.commit");
    // Events take effect in order, so the answer to this one comes after all the text.
    send("input_audio_buffer.clear");
    on.finishing();
  }

  socket.onopen = () => {
    wasAccepted = true;
    const include = ["item.input_audio_transcription.details"];
    send("session.update", { session: { type: "transcription", audio: { input }, include } });
    microphone.start(sendPiece);
    on.listening();
  };

  try {
    await new Promise((resolve, reject) => {
      signal.addEventListener("abort", () => reject(signal.reason));
      socket.onclose = ({ code }) => reject(new ServerError(whyClosed(wasAccepted, code)));
      socket.onmessage = ({ data }) => {
        const event = JSON.parse(data);
        if (event.type === `${TRANSCRIPTION}.delta`) {
          if (event.delta) on.text(event.delta, event.words[0].start);
          if ("partial" in event) on.partial(event.partial);
        } else if (event.type === `${TRANSCRIPTION}.completed`) {
          on.turnEnd();
        } else if (event.type === "input_audio_buffer.cleared") {
          resolve();
        } else if (event.type === "error" && event.error.code !== NO_AUDIO) {
          reject(new Error(event.error.message));
        }
      };
    });
  } finally {
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
  }
}

function whyClosed(wasAccepted, code) {
  // A browser keeps the answer to a failed handshake to itself.
  if (!wasAccepted) return "the server accepted no live session. It may be at its limit";
  return code === SERVICE_RESTART ? "the server is stopping" : "the connection to the server broke";
}
