"""`/v1/realtime`: the Realtime API's transcription sessions.

connection  reads and writes the WebSocket
session     takes a client's events in order, and feeds its audio to a live stream
config      is what `session.update` sets
turns       makes items and events of the stream's words
"""
