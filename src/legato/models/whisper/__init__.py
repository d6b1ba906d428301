"""OpenAI's Whisper: speech to text."""
