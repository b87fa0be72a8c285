"""The alerts, the dashboard and the autoscaler's query, in a real Prometheus that scrapes the service."""

import json
import math
import re
import socket
from pathlib import Path

import httpx
import pytest
import yaml

from loadtest.servers import find_free_port, run_server
from tests.deploy.cluster import CHART, EVERYTHING, get_output, render_chart
from tests.support.images import encode_image
from tests.support.models import draw_markers, make_lattice
from tests.support.server import Server, wait_until
from tests.support.stores import find_program

TILE = encode_image(draw_markers((640, 640), make_lattice(3)), "JPEG")
ALERT_TESTS = Path(__file__).with_name("alerts_test.yaml")


@pytest.fixture(scope="module")
def objects():
    return render_chart(*EVERYTHING)


def abandon_request(server, gpu):
    (gpu.faults / "hold").touch()
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            b"POST /v1/detect HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%b" % (len(TILE), TILE)
        )
        wait_until(lambda: server.read_metric("crowncount_queue_depth"))
    wait_until(lambda: server.read_metric("crowncount_abandoned_total"))
    (gpu.faults / "hold").unlink()


@pytest.fixture(scope="module")
def prometheus(objects, tmp_path_factory, markers, simulate_gpu):
    """A Prometheus that scrapes with the job and namespace labels that the Prometheus Operator would set."""
    directory, gpu, port = tmp_path_factory.mktemp("prometheus"), simulate_gpu(), find_free_port()
    service, monitor = objects["Service", "crowncount"], objects["ServiceMonitor", "crowncount"]["spec"]
    (endpoint,) = monitor["endpoints"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert endpoint["port"] in [entry["name"] for entry in service["spec"]["ports"]]
    env = gpu.env | {"CROWNCOUNT_NO_AUTH": "true", "CROWNCOUNT_ADMIN_KEY": "monitoring"}
    with Server(directory, "--model", markers, "--workers", 1, env=env) as server:
        targets = {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "default"}}
        job = {"job_name": service["metadata"]["name"], "metrics_path": endpoint["path"], "static_configs": [targets]}
        intervals = {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        (directory / "rules.yaml").write_text(json.dumps(objects["PrometheusRule", "crowncount"]["spec"]))
        (directory / "config.yaml").write_text(
            json.dumps({"global": intervals, "rule_files": ["rules.yaml"], "scrape_configs": [job]})
        )
        command = [
            find_program("prometheus"),
            f"--config.file={directory}/config.yaml",
            f"--storage.tsdb.path={directory}/series",
        ]
        command += [f"--web.listen-address=127.0.0.1:{port}"]
        with (
            run_server(command, port, "/-/ready", {}, directory / "prometheus.log") as started,
            httpx.Client(base_url=f"{started.url}/api/v1", trust_env=False) as api,
        ):
            abandon_request(server, gpu)
            wait_until(lambda: server.detect(TILE) and any(query_values(api, "rate(crowncount_trees_total[1m])")))
            server.http.post(
                "/v1/jobs", content=TILE, headers={"Authorization": "Bearer monitoring"}
            ).raise_for_status()
            wait_until(lambda: any(query_values(api, "rate(crowncount_job_duration_seconds_count[1m])")))
            yield api


def query_values(prometheus, query):
    response = prometheus.get("/query", params={"query": query}).json()
    assert response["status"] == "success", response
    return [float(series["value"][1]) for series in response["data"]["result"]]


def test_each_alert_fires_when_it_should():
    assert "SUCCESS" in get_output("promtool", "test", "rules", ALERT_TESTS)
    (group,) = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    cases = [
        case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test.get("alert_rule_test", [])
    ]
    assert {rule["alert"] for rule in group["rules"]} == {case["alertname"] for case in cases if "exp_alerts" in case}


def test_the_alerts_read_series_that_exist(prometheus):
    (group,) = prometheus.get("/rules").json()["data"]["groups"]
    for rule in group["rules"]:
        selectors = re.findall(r"\w+\{.*?\}", rule["query"])
        assert selectors and all('namespace="default"' in selector for selector in selectors)
        assert all(query_values(prometheus, selector.replace("5..", "2..")) for selector in selectors), rule["name"]
        assert rule["health"] == "ok"
        assert rule["state"] != "firing"


def test_every_query_of_the_dashboard_gives_numbers(objects, prometheus):
    dashboard = json.loads(objects["ConfigMap", "crowncount-dashboard"]["data"]["crowncount.json"])
    panel_values = {}
    for panel in dashboard["panels"]:
        for target in panel.get("targets", []):
            query = target["expr"]
            for variable, value in ("$job", "crowncount"), ("$namespace", ".*"), ("$__rate_interval", "1m"):
                query = query.replace(variable, value)
            panel_values[panel["title"]] = numbers = query_values(prometheus, query)
            assert numbers and all(map(math.isfinite, numbers)), (panel["title"], numbers)
    assert (panel_values["Ready replicas"], panel_values["GPU utilisation"], panel_values["GPU memory in use"]) == (
        [1],
        [0.42],
        [0.125],
    )
    assert panel_values["Error ratio"] == panel_values["Engine restarts since the service started"] == [0]


def test_autoscaler_query_returns_one_value(objects, prometheus):
    (trigger,) = objects["ScaledObject", "crowncount"]["spec"]["triggers"]
    (wait_s,) = query_values(prometheus, trigger["metadata"]["query"])
    assert 0 < wait_s < math.inf


def test_worker_autoscaler_reads_zero_when_no_job_is_unfinished(objects, prometheus):
    scaler = objects["ScaledObject", "crowncount-jobs"]["spec"]
    assert scaler["minReplicaCount"] == 0
    assert "replicas" not in objects["Deployment", scaler["scaleTargetRef"]["name"]]["spec"]
    queries = [trigger["metadata"]["query"] for trigger in scaler["triggers"]]
    wait_until(lambda: [query_values(prometheus, query) for query in queries] == [[0], [0]])
