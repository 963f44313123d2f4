"""An HTTP server that forks for each connection, and does what a request's path says."""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler
from socketserver import ForkingTCPServer

HANG_S, POLL_S = 2, 4


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path == "/killed":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep({"/hangs": HANG_S, "/poll": POLL_S}.get(self.path, 0))
        if self.path in ("/closes", "/hangs"):
            self.close_connection = True
            return
        body = bytes(4 << 20 if self.path == "/large" else 100)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Server(ForkingTCPServer):
    request_queue_size, max_children = 128, 200

    def process_request(self, request, address):
        self._let_go, self._holding = os.pipe()
        super().process_request(request, address)  # only the parent returns
        os.close(self._holding)
        os.close(self._let_go)

    def finish_request(self, request, address):
        """A worker's death ends the connection only once the parent has closed its copy."""
        os.close(self._holding)
        os.read(self._let_go, 1)
        super().finish_request(request, address)


if __name__ == "__main__":
    Server(("", int(sys.argv[1])), Handler).serve_forever()
