// On the audio thread: it posts its input as pieces of PCM16. Any message asks for the last one.

// Longer pieces are fewer events for the server, but the text comes later.
const PIECE_SECONDS = 0.1;

class Pcm16 extends AudioWorkletProcessor {
  #piece = new DataView(new ArrayBuffer(2 * Math.round(PIECE_SECONDS * sampleRate)));
  #filled = 0;
  #hasEnded = false;

  constructor() {
    super();
    this.port.onmessage = () => {
      this.#hasEnded = true;
      this.#post();
    };
  }

  process([[samples = []]]) {
    if (this.#hasEnded) return false;
    for (const sample of samples) {
      const level = Math.round(32767 * Math.max(-1, Math.min(1, sample)));
      this.#piece.setInt16(this.#filled, level, true);
      this.#filled += 2;
      if (this.#filled === this.#piece.byteLength) this.#post();
    }
    return true;
  }

  #post() {
    const bytes = new Uint8Array(this.#piece.buffer.slice(0, this.#filled));
    this.port.postMessage({ bytes, isLast: this.#hasEnded }, [bytes.buffer]);
    this.#filled = 0;
  }
}

registerProcessor("pcm16", Pcm16);
