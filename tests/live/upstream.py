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


if __name__ == "__main__":
    Server(("", int(sys.argv[1])), Handler).serve_forever()
