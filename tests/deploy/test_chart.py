"""The manifests that the chart renders, and the values that it rejects."""

import tomllib

import pytest
import yaml

from crowncount.service.settings import Settings
from tests.deploy.cluster import CHART, EVERYTHING, get_container, get_output, get_pod_spec, render_chart, run_program
from tests.support.images import ROOT

SHARED = "database.type=postgresql,database.secretName=db,s3.bucket=b"


@pytest.mark.parametrize("values", [(), ("--set", "device=cpu"), EVERYTHING])
def test_helm_lint_passes(values):
    assert "0 chart(s) failed" in get_output("helm", "lint", "--strict", CHART, *values)


def test_the_chart_is_for_this_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_the_default_is_one_replica_on_one_gpu_that_neither_overlaps_itself_nor_blocks_a_drain():
    objects = render_chart()
    deployment = objects["Deployment", "crowncount"]
    container = get_container(deployment)
    assert (deployment["spec"]["replicas"], deployment["spec"]["strategy"]) == (1, {"type": "Recreate"})
    assert "PodDisruptionBudget" not in {kind for kind, _ in objects}
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert [toleration["key"] for toleration in get_pod_spec(deployment)["tolerations"]] == ["nvidia.com/gpu"]
    allowed_s = container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"]
    assert 1800 <= allowed_s < deployment["spec"]["progressDeadlineSeconds"]
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    stopping_s = int(env["CROWNCOUNT_DRAIN_S"]) + int(env["CROWNCOUNT_SHUTDOWN_S"])
    assert get_pod_spec(deployment)["terminationGracePeriodSeconds"] > stopping_s + 5


def test_cpu_profile_requests_no_nvidia_resources():
    assert "nvidia" not in str(render_chart("--set", "device=cpu"))


@pytest.mark.parametrize(
    ("values", "expected_quota"),
    [
        ("device=gpu", str(50 << 30)),
        ("persistence.size=1.5T", "750000000000"),
        ("settings.quota_bytes=80000000000", "80000000000"),
        ("s3.bucket=b", None),
    ],
)
def test_default_quota_fits_the_volume(values, expected_quota):
    container = get_container(render_chart("--set", values)["Deployment", "crowncount"])
    env = {variable["name"]: variable.get("value") for variable in container["env"]}
    assert env.get("CROWNCOUNT_QUOTA_BYTES") == expected_quota


@pytest.mark.parametrize(
    ("values", "max_surge", "max_unavailable"),
    [("device=gpu", 0, 1), ("device=cpu", 1, 0), ("rollingUpdate.maxSurge=1,rollingUpdate.maxUnavailable=0", 1, 0)],
)
def test_rolling_update_needs_no_spare_gpu_by_default(values, max_surge, max_unavailable):
    strategy = render_chart("--set", f"{SHARED},replicas=2,{values}")["Deployment", "crowncount"]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": max_surge, "maxUnavailable": max_unavailable}


def test_network_policy_admits_only_the_namespace_or_the_listed_peers():
    def get_other_peers(*values):
        (rule,) = render_chart(*values)["NetworkPolicy", "crowncount"]["spec"]["ingress"]
        release_pods, *other_peers = rule["from"]
        assert release_pods["podSelector"]["matchLabels"]["app.kubernetes.io/instance"] == "crowncount"
        return other_peers

    assert get_other_peers() == [{"podSelector": {}}]
    assert get_other_peers(*EVERYTHING) == [
        {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}}}
        for name in ("ingress", "monitoring")
    ]


def test_every_variable_is_a_setting_with_a_valid_value(monkeypatch):
    for (kind, _), owner in render_chart(*EVERYTHING).items():
        if kind in ("Deployment", "Job", "Pod"):
            assert get_pod_spec(owner)["enableServiceLinks"] is False
            for variable in get_container(owner)["env"]:
                if (name := variable["name"]).startswith("CROWNCOUNT_"):
                    assert name.removeprefix("CROWNCOUNT_").lower() in Settings.model_fields
                    monkeypatch.setenv(name, variable.get("value", "from-a-secret-of-some-length"))
    settings = Settings.resolve()
    assert (settings.max_body_bytes, settings.history, settings.migrate_on_start) == (10**9, False, False)


@pytest.mark.parametrize(
    ("jobs", "training", "expected_work"), [(0, 0, "all"), (1, 0, "training"), (0, 1, "jobs"), (1, 1, "none")]
)
def test_serving_pods_run_task_kinds_without_workers(jobs, training, expected_work):
    objects = render_chart("--set", f"{SHARED},workers.jobs.replicas={jobs},workers.training.replicas={training}")
    assert {"name": "CROWNCOUNT_WORK", "value": expected_work} in get_container(objects["Deployment", "crowncount"])[
        "env"
    ]
    assert sum(kind == "Deployment" for kind, _ in objects) == 1 + jobs + training


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ("replicas=2", "split the state"),
        ("autoscaling.enabled=true,autoscaling.prometheusUrl=http://p", "split the state"),
        ("workers.jobs.replicas=1", "split the state"),
        ("workers.jobs.autoscaling.enabled=true,autoscaling.prometheusUrl=http://p", "split the state"),
        (f"{SHARED},workers.jobs.autoscaling.enabled=true", "prometheusUrl"),
        (f"{SHARED},workers.training.autoscaling.enabled=true", "training/autoscaling"),
        ("replicas=2,s3.bucket=b", "split the state"),
        ("replicas=2,database.type=postgresql,database.secretName=db", "split the state"),
        ("replicas=2,database.type=postgresql,s3.bucket=b", "database.secretName"),
        ("database.secretName=db", "database.secretName"),
        (f"{SHARED},replicas=2,settings.database_url=sqlite:///data/mine.db", "settings.database_url"),
        (f"{SHARED},replicas=2,extraEnv[0].name=crowncount_s3_bucket", "extraEnv"),
        (f"{SHARED},replicas=2,rollingUpdate.maxUnavailable=2", "every replica"),
        (f"{SHARED},autoscaling.enabled=true", "prometheusUrl"),
        ("s3.endpoint=http://objects", "s3.bucket"),
        ("ingress.enabled=true,ingress.host=trees.example.org", "trustedProxies"),
        ("httpRoute.enabled=true,httpRoute.host=trees.example.org", "trustedProxies"),
        ("httpRoute.enabled=true,httpRoute.host=trees.example.org,trustedProxies={192.0.2.0/24}", "parentRefs"),
        ("ingress.enabled=true,ingress.host=trees.example.org,trustedProxies={192.0.2.0/24}", "networkPolicy.from"),
        ("service.type=LoadBalancer", "networkPolicy.from"),
        ("settings.quota_bytes=200000000000", "persistence.size"),
        ("image.target=cpu", "device gpu"),
        ("replicaCount=2", "replicaCount"),
        ("device=tpu", "device"),
    ],
)
def test_invalid_values_are_rejected(values, cause):
    completed = run_program("helm", "template", CHART, "--set", values)
    assert completed.returncode and cause in completed.stderr
