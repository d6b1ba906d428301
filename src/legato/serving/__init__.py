"""`legato serve`: OpenAI's API over HTTP and WebSocket. It needs the extra "serve"."""
