"""Real servers, in a namespace of the test's."""

import socket

from tests.live.world import SERVER, eventually

HTTP_PORT = 8080


def _ask_nginx():
    with socket.create_connection((SERVER[4], HTTP_PORT)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with connection.makefile("rb") as answer:
            return int(answer.read().rpartition(b"\n")[2])


class Nginx:
    worker_that_answers = staticmethod(_ask_nginx)

    def __init__(self, namespace, folder, workers=1):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            f"daemon off; user root; pid {folder}/nginx.pid; worker_processes {workers};"
            f"events {{}} http {{ access_log off; {paths}"
            f"server {{ listen {HTTP_PORT}; return 200 $pid; }} }}"
        )
        self._process = namespace.popen("nginx", "-e", "stderr", "-c", folder / "nginx.conf")
        self.pid = self._process.pid
        eventually((folder / "nginx.pid").exists, "nginx")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()
