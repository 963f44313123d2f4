"""A real Prometheus with the shipped alert rules, and a tracer's page. Both are in a namespace."""

import http.client
import json
import subprocess
from collections import Counter
from pathlib import Path
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

DEPLOY = Path(__file__).parents[2] / "deploy"


def get(namespace, port, path="/metrics"):
    def fetch():
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", path)
        return connection.getresponse().read().decode()

    try:
        return namespace.inside(fetch)
    except ConnectionRefusedError:
        return ""


def serve(net, program, port, watched, *arguments, **options):
    scope = ["--netns", str(watched.inode), "--exclude-port", "9090,9747,9748"]
    listen = ["--listen", f"127.0.0.1:{port}", *arguments]
    return net.near.inside(lambda: program.start("serve", *listen, scope=scope, **options))


def samples(page, name):
    families = text_string_to_metric_families(page)
    return [sample for family in families for sample in family.samples if sample.name == name]


def sums(page, name, *by, **only):
    """As `sum by (...)` would give them."""
    found = Counter()
    for sample in samples(page, name):
        if only.items() <= sample.labels.items():
            found[tuple(sample.labels[label] for label in by)] += sample.value
    return dict(found)


class Prometheus:
    def __init__(self, namespace, folder, ports, target_labels=None):
        targets = {"targets": [f"127.0.0.1:{port}" for port in ports], "labels": target_labels}
        configuration = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(DEPLOY / "alerts.yml")],
            "scrape_configs": [
                {"job_name": "cmtrace", "honor_labels": True, "static_configs": [targets]}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(configuration))
        self._namespace = namespace
        self._process = namespace.popen(
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            "--web.listen-address=127.0.0.1:9090",
            stderr=subprocess.DEVNULL,
        )

    def ask(self, path, **parameters):
        """None until it is ready."""
        page = get(self._namespace, 9090, f"/api/v1/{path}?{urlencode(parameters)}")
        if not page.startswith("{"):
            return None
        answer = json.loads(page)
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def query(self, query, *by):
        """Each value now, by these labels."""
        rows = (self.ask("query", query=query) or {"result": []})["result"]
        return {tuple(map(row["metric"].get, by)): float(row["value"][1]) for row in rows}

    def close(self):
        self._process.kill()
        self._process.wait()
