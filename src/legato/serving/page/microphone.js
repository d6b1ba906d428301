// The microphone, as pieces of PCM16 at the rate of the audio hardware.

const PROBLEMS = {
  NotAllowedError: "the microphone was refused. Allow it for this page in the browser's settings",
  NotFoundError: "no microphone was found",
  NotReadableError: "the microphone cannot be opened. Another program may be using it",
};
const INSECURE = "browsers give the microphone only to a page on localhost or with HTTPS";
// These are made for calls. They distort speech, and would take out what the loudspeakers play.
const UNFILTERED = { echoCancellation: false, noiseSuppression: false };

export class Microphone {
  #context;
  #stream;
  #worklet;

  static async open() {
    if (!isSecureContext) throw new Error(INSECURE);
    const microphone = new Microphone();
    try {
      await microphone.#open();
      return microphone;
    } catch (error) {
      microphone.release();
      throw new Error(PROBLEMS[error.name] ?? error.message);
    }
  }

  async #open() {
    // Before any wait, as a browser may let audio start only during a click.
    this.#context = new AudioContext();
    this.#stream = await navigator.mediaDevices.getUserMedia({ audio: UNFILTERED });
    await this.#context.audioWorklet.addModule(new URL("pcm_worklet.js", import.meta.url));
    const mono = { channelCount: 1, channelCountMode: "explicit", numberOfOutputs: 0 };
    this.#worklet = new AudioWorkletNode(this.#context, "pcm16", mono);
  }

  get rate() {
    return this.#context.sampleRate;
  }

  /** `onPiece` gets the bytes, and whether they are the last: after `stop`, or an unplugging. */
  start(onPiece) {
    this.#worklet.port.onmessage = ({ data }) => {
      if (data.isLast) this.release();
      onPiece(data.bytes, data.isLast);
    };
    this.#stream.getTracks()[0].onended = () => this.stop();
    this.#context.createMediaStreamSource(this.#stream).connect(this.#worklet);
  }

  stop() {
    this.#stopTracks();
    this.#worklet.port.postMessage("end");
  }

  release() {
    this.#stopTracks();
    this.#worklet?.port.close();
    this.#context?.close();
    this.#context = null;
  }

  #stopTracks() {
    for (const track of this.#stream?.getTracks() ?? []) track.stop();
  }
}
