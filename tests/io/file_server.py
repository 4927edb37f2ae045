"""A file server on loopback, which fails as it is told to."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append(self.path[1:])
        mishap = server.mishaps.pop(0) if server.mishaps else {}
        content = server.files.get(self.path[1:])
        if mishap.get("hang_up"):
            return
        if content is None or "status" in mishap:
            self.send_response(mishap.get("status", 404))
            self.send_header("Retry-After", mishap.get("retry_after", "0"))
            return self.end_headers()
        tag = f'"{hashlib.sha256(content).hexdigest()}"'
        asks_for_part = "Range" in self.headers and self.headers.get("If-Range", tag) == tag
        start = int(self.headers["Range"][6:-1]) if asks_for_part and server.resumes else 0
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        if server.tags:
            self.send_header("ETag", tag)
        self.end_headers()
        sent = content[start:][: mishap.get("drop_after")]
        server.sent += len(sent)
        self.wfile.write(sent)

    def log_message(self, *_):
        pass


@pytest.fixture
def file_server(monkeypatch):
    """Serves its `files`. Each request meets the next of its `mishaps`, if one is left."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.files, running.mishaps, running.asked, running.sent = {}, [], [], 0
        running.resumes = running.tags = True
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()
