"""Real servers, in a namespace of the test's."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from shutil import which

from tests.live.world import SERVER, eventually

HTTP_PORT = 8080
#: PostgreSQL refuses to run as root. In a user namespace it is nobody, yet can read our files.
AS_NOBODY = ("unshare", "--user", "--map-user=65534")


def _ask_nginx():
    with socket.create_connection((SERVER[4], HTTP_PORT)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        with connection.makefile("rb") as answer:
            return int(answer.read().rpartition(b"\n")[2])


def make_certificate(folder):
    """Gives one file with a new key and its certificate."""
    pem = folder / "server.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    command = ["openssl", "req", "-x509", *key, "-subj", "/CN=shop.example"]
    pem.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    pem.chmod(0o600)
    return pem


def postgres_program(name):
    """scripts/test unpacks them beside nginx."""
    (path,) = Path(which("nginx")).parents[1].glob(f"lib/postgresql/*/bin/{name}")
    return path


class Server:
    def __init__(self, namespace, port, *argv):
        self._process = namespace.popen(*map(str, argv), stdout=subprocess.DEVNULL)
        self.pid = self._process.pid

        def listens():
            assert self._process.poll() is None, f"{argv[0]} has ended"
            return namespace.run("ss", "-Hltn", f"sport = :{port}")

        eventually(listens, str(argv[0]))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()


class Nginx(Server):
    worker_that_answers = staticmethod(_ask_nginx)

    def __init__(self, namespace, folder, workers=1, http=None):
        """`http` must listen on HTTP_PORT."""
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        http = http or f"access_log off; server {{ listen {HTTP_PORT}; return 200 $pid; }}"
        (folder / "nginx.conf").write_text(
            f"daemon off; user root; pid {folder}/nginx.pid; worker_processes {workers};"
            f"events {{}} http {{ {paths} {http} }}"
        )
        super().__init__(namespace, HTTP_PORT, "nginx", "-e", "stderr", "-c", folder / "nginx.conf")
        eventually((folder / "nginx.pid").exists, "nginx")


class Upstream(Server):
    """tests/live/upstream.py."""

    def __init__(self, namespace, port):
        super().__init__(
            namespace, port, sys.executable, Path(__file__).with_name("upstream.py"), port
        )


class Haproxy(Server):
    def __init__(self, namespace, folder, port, configuration):
        (folder / "haproxy.cfg").write_text(configuration)
        super().__init__(namespace, port, "haproxy", "-db", "-f", folder / "haproxy.cfg")


class Redis(Server):
    def __init__(self, namespace, folder, port, pem, idle_s):
        """It also takes TLS, on the next port."""
        (server := folder / "redis-server").symlink_to(which("redis-check-rdb"))  # one program
        tls = {"port": port + 1, "cert-file": pem, "key-file": pem, "auth-clients": "no"}
        options = {"port": port, "save": "", "protected-mode": "no", "timeout": idle_s}
        options |= {f"tls-{name}": value for name, value in tls.items()}
        words = [word for name, value in options.items() for word in (f"--{name}", value)]
        super().__init__(namespace, port + 1, server, *words)


class Postgres(Server):
    def __init__(self, namespace, folder, port, pem):
        data = folder / "postgres"
        initdb = [*AS_NOBODY, postgres_program("initdb"), "-NU", "shop", "-A", "trust", data]
        subprocess.run(initdb, check=True, capture_output=True, env=os.environ | {"LC_ALL": "C"})
        (data / "pg_hba.conf").write_text("host all all all trust\n")
        settings = {
            "listen_addresses": "*",
            "port": port,
            "unix_socket_directories": "",
            "ssl": "on",
        }
        settings |= {"ssl_cert_file": pem, "ssl_key_file": pem, "jit": "off"}
        settings["log_min_messages"] = "panic"
        words = [f"--{name}={value}" for name, value in settings.items()]
        super().__init__(
            namespace, port, *AS_NOBODY, postgres_program("postgres"), "-D", data, *words
        )
        ready = [postgres_program("pg_isready"), "-qh", "127.0.0.1", "-p", str(port), "-U", "shop"]
        eventually(lambda: namespace.popen(*ready).wait() == 0, "PostgreSQL")
