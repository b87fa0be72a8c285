"""Installing, upgrading and removing the chart on a real API server."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from tests.deploy.cluster import CHART, EVERYTHING, get_container, get_pod_spec, render_chart
from tests.support.server import wait_until

SERVING, KEY, DATA = (
    ("Deployment", "crowncount"),
    ("Secret", "crowncount"),
    ("PersistentVolumeClaim", "crowncount-data"),
)


def admit_pods(cluster, namespace, objects):
    """Dry-run each pod, since a Deployment is accepted even if its pods would be rejected."""
    for (kind, name), owner in objects.items():
        if kind in ("Deployment", "Job", "Pod"):
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": get_pod_spec(owner)}
            cluster.create_object(namespace, pod, "--dry-run=server")


def finish_migration(cluster, namespace):
    """Complete the migration Job as its controller would. Return the objects as they were before that."""
    wait_until(lambda: cluster.run_kubectl(namespace, "get", "jobs", "--output=name"))
    time = datetime.now(UTC).strftime("%FT%TZ")
    conditions = [{"type": kind, "status": "True"} for kind in ("SuccessCriteriaMet", "Complete")]
    status = {"status": {"startTime": time, "completionTime": time, "succeeded": 1, "conditions": conditions}}
    objects = cluster.list_objects(namespace)
    patch = "--subresource=status", "--type=merge", f"--patch={json.dumps(status)}"
    cluster.run_kubectl(namespace, "patch", "job/crowncount-migrate", *patch)
    return objects


def test_the_key_and_the_volume_survive_upgrade_rollback_and_reinstallation(cluster):
    namespace = cluster.create_namespace("alone")
    assert "port-forward" in cluster.run_helm(namespace, "install", "crowncount", CHART)
    first = cluster.list_objects(namespace)
    admit_pods(cluster, namespace, first)

    def run_helm_and_check(*command):
        cluster.run_helm(namespace, *command)
        now = cluster.list_objects(namespace)
        assert now[KEY]["data"] == first[KEY]["data"]
        assert now[DATA]["metadata"]["uid"] == first[DATA]["metadata"]["uid"]
        return now.get(SERVING) and get_container(now[SERVING])

    upgrade = "upgrade", "crowncount", CHART, "--reuse-values", "--set"
    assert run_helm_and_check(*upgrade, "image.version=9.9.9,device=cpu")["image"] == "crowncount:9.9.9-cpu"
    stopped = run_helm_and_check(*upgrade, "maintenance=true")
    assert "sleep" in stopped["command"] and not {"args", "livenessProbe", "startupProbe"} & set(stopped)
    assert run_helm_and_check("rollback", "crowncount", 1) == get_container(first[SERVING])
    assert run_helm_and_check("uninstall", "crowncount") is None
    assert run_helm_and_check("install", "crowncount", CHART) == get_container(first[SERVING])


def test_enabling_all_components_migrates_first_and_is_reversible(cluster):
    namespace = cluster.create_namespace("several")
    cluster.run_helm(namespace, "install", "crowncount", CHART)
    first = cluster.list_objects(namespace)
    with ThreadPoolExecutor(1) as thread:
        upgrade = thread.submit(cluster.run_helm, namespace, "upgrade", "crowncount", CHART, *EVERYTHING)
        while_migrating = finish_migration(cluster, namespace)
        upgrade.result()
    assert while_migrating[SERVING]["spec"] == first[SERVING]["spec"]

    grown, rendered = cluster.list_objects(namespace), render_chart(*EVERYTHING)
    hooks = {key for key, manifest in rendered.items() if "helm.sh/hook" in manifest["metadata"].get("annotations", {})}
    assert set(rendered) - hooks - set(grown) == {("ServiceAccount", "crowncount")}  # which is not listed
    assert grown[SERVING]["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert grown["PodDisruptionBudget", "crowncount"]["spec"]["selector"] == grown[SERVING]["spec"]["selector"]
    assert grown[KEY]["data"] == first[KEY]["data"] and DATA in grown
    selector = grown["Service", "crowncount"]["spec"]["selector"].items()
    deployments = {key: manifest for key, manifest in grown.items() if key[0] == "Deployment"}
    assert [
        key for key, manifest in deployments.items() if selector <= manifest["spec"]["selector"]["matchLabels"].items()
    ] == [SERVING]
    admit_pods(cluster, namespace, rendered)
    cluster.create_object(namespace, rendered["Job", "crowncount-locust"], "--dry-run=server")

    cluster.run_helm(namespace, "upgrade", "crowncount", CHART, "--reset-values")
    assert cluster.list_objects(namespace)[SERVING]["spec"] == first[SERVING]["spec"]
