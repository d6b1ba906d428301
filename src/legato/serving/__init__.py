"""`legato serve`: OpenAI's API over HTTP and WebSocket. It needs the extra "serve".

    server     runs the app in this process, and `replicas` on Ray Serve
    app        puts the routes behind `outcomes`, `access` and `admission`, in that order
    catalog    loads the models, and finds the one that a request names
    speech     transcribes uploads
    realtime   transcribes live audio
    text       completes chats and prompts

Handlers run on one event loop and never wait for a model. Each has its own thread, which batches.
"""
