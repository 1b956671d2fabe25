"""A stand-in for an OpenAI-compatible server."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """Chat completions on loopback.

    `respond(body)` returns a reply's text, a choice as a dict, `(status, headers, content)`, or None to hang up.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.respond = lambda body: "Hello."
        self.bodies, self.keys, self.paths, self.headers = [], [], [], []
        self.closing = threading.Event()

    def script(self, *steps):
        remaining = iter(steps)
        self.respond = lambda body: step() if callable(step := next(remaining)) else step


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["Authorization"])
        self.server.paths.append(self.path)
        self.server.headers.append(str(self.headers))
        answer = self.server.respond(body)
        if answer is None:
            return
        if isinstance(answer, str):
            answer = {"message": {"content": answer}, "finish_reason": "stop"}
        status, headers, content = (200, {}, json.dumps({"choices": [answer]})) if isinstance(answer, dict) else answer
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            for piece in [content] if isinstance(content, str) else content:
                self.wfile.write(piece.encode())

    def log_message(self, *_):
        pass
