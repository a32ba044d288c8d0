"""Serves the live page, and its sections as server-sent events, to this machine alone."""

import contextlib
import re
import socketserver
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from gradloom.errors import UsageError
from gradloom.watch.board import Board
from gradloom.watch.document import live_document, service_worker

# A web site can point its own name at 127.0.0.1, but its requests then carry that name. The port
# may be any, because an SSH tunnel can change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)

# The page holds the rest of its content policy itself.
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    # So that a port is free again at once. On Windows, the option would share a port in use.
    allow_reuse_address = sys.platform != "win32"

    def __init__(self, board: Board, port: int) -> None:
        self.board = board
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(
                f"The live page cannot have port {port}: {error.strerror}. Choose another, or 0 "
                "for any that is free."
            ) from error
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"
        self._thread = threading.Thread(target=self.serve_forever, name="watch", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """The garbage collector may call this anywhere, and `shutdown` waits for the thread."""
        if threading.current_thread() is self._thread:
            threading.Thread(target=self.close, daemon=True).start()
        elif self._thread.is_alive():  # in a forked process it is not
            self.board.close()
            self.shutdown()
            self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 60  # seconds, after which a connection that neither speaks nor listens is dropped

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the tab was closed
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self.send_error(HTTPStatus.FORBIDDEN, explain=f"Open {self.server.url} instead")
        elif path in ("/", "/gradloom"):  # page/reloading.js moves a tab to the second
            self._begin("text/html; charset=utf-8")
            self.wfile.write(live_document())
        elif path == "/worker.js":
            self._begin("text/javascript; charset=utf-8")
            self.wfile.write(service_worker())
        elif path == "/events":
            self._begin("text/event-stream")
            with contextlib.closing(self.server.board.follow()) as changes:
                for sections in changes:
                    # A line that starts with a colon is a comment. Writing it finds a closed tab.
                    self.wfile.write(f"data: {sections}\n\n".encode() if sections else b":\n\n")
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _begin(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in {"Content-Type": content_type, **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        """Standard error is for the progress bar."""
