"""Helm, and a real Kubernetes API server on this machine. It has no nodes, so objects are checked but nothing runs."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from loadtest.servers import find_free_port, run_server
from tests.support.images import ROOT
from tests.support.server import wait_until
from tests.support.stores import find_program

CHART = ROOT / "helm/crowncount"
EVERYTHING = "--values", Path(__file__).with_name("everything.yaml")
_OPERATORS = {
    "ServiceMonitor": ("monitoring.coreos.com", "v1"),
    "PrometheusRule": ("monitoring.coreos.com", "v1"),
    "HTTPRoute": ("gateway.networking.k8s.io", "v1"),
    "ScaledObject": ("keda.sh", "v1alpha1"),
}


def run_program(name, *arguments, **options):
    return subprocess.run(
        [find_program(name), *map(str, arguments)], capture_output=True, text=True, timeout=120, **options
    )


def get_output(name, *arguments, **options):
    completed = run_program(name, *arguments, **options)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout


def render_chart(*arguments):
    """Return the chart's manifests, by kind and name."""
    manifests = filter(None, yaml.safe_load_all(get_output("helm", "template", "crowncount", CHART, *arguments)))
    return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}


def get_pod_spec(owner):
    return owner["spec"] if owner["kind"] == "Pod" else owner["spec"]["template"]["spec"]


def get_container(owner):
    (container,) = get_pod_spec(owner)["containers"]
    return container


class Cluster:
    def __init__(self, kubeconfig):
        self._options = "--kubeconfig", kubeconfig

    @classmethod
    @contextmanager
    def start(cls, directory):
        etcd_port, peer_port, port, token = find_free_port(), find_free_port(), find_free_port(), secrets.token_hex()
        etcd = [
            find_program("etcd"),
            f"--data-dir={directory}/etcd",
            f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
        ]
        etcd += [f"--{kind}-client-urls=http://127.0.0.1:{etcd_port}" for kind in ("listen", "advertise")]
        (directory / "tokens.csv").write_text(f"{token},tester,tester,system:masters\n")
        get_output("openssl", "genrsa", "-out", directory / "accounts.key", 2048)
        options = {
            "etcd-servers": f"http://127.0.0.1:{etcd_port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": directory,
            "token-auth-file": directory / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": "https://127.0.0.1",
            "service-account-key-file": directory / "accounts.key",
            "service-account-signing-key-file": directory / "accounts.key",
        }
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(directory / "apiserver.crt")}
        kubeconfig = {
            "clusters": [{"name": "local", "cluster": server}],
            "users": [{"name": "tester", "user": {"token": token}}],
            "contexts": [{"name": "local", "context": {"cluster": "local", "user": "tester"}}],
            "current-context": "local",
        }
        (directory / "kubeconfig").write_text(json.dumps(kubeconfig))
        with ExitStack() as stack:
            stack.enter_context(run_server(etcd, etcd_port, "/health", {}, directory / "etcd.log"))
            command = [find_program("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items())]
            log = stack.enter_context((directory / "apiserver.log").open("wb"))
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
            cluster = cls(directory / "kubeconfig")
            wait_until(
                lambda: process.poll() or run_program("kubectl", *cluster._options, "get", "--raw=/readyz").stdout
            )
            assert process.poll() is None, (directory / "apiserver.log").read_text()[-2000:]
            cluster._register_operators()
            yield cluster

    def _register_operators(self):
        """Register the custom resource kinds without schemas, since the operators are not installed."""
        for kind, (group, version) in _OPERATORS.items():
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            spec = {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            }
            head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
            annotations = {"api-approved.kubernetes.io": "unapproved, a test stub"}  # required for *.k8s.io groups
            metadata = {"name": f"{kind.lower()}s.{group}", "annotations": annotations}
            self.create_object("default", head | {"metadata": metadata, "spec": spec})

    def create_namespace(self, name):
        """Create a namespace that enforces the restricted Pod Security Standard."""
        metadata = {"name": name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        self.create_object(name, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        self.run_kubectl(name, "create", "serviceaccount", "default")
        return name

    def run_kubectl(self, namespace, *arguments, **options):
        return get_output("kubectl", *self._options, "--namespace", namespace, *arguments, **options)

    def create_object(self, namespace, manifest, *arguments):
        self.run_kubectl(
            namespace, "create", "--validate=strict", "--filename=-", *arguments, input=json.dumps(manifest)
        )

    def list_objects(self, namespace):
        kinds = "deploy,job,svc,secret,pvc,pdb,ingress,netpol,cm,servicemonitors,prometheusrules,scaledobjects"
        kinds += ",httproutes"
        manifests = json.loads(self.run_kubectl(namespace, "get", kinds, "--output=json"))["items"]
        return {(manifest["kind"], manifest["metadata"]["name"]): manifest for manifest in manifests}

    def run_helm(self, namespace, *arguments):
        return get_output("helm", *self._options, "--namespace", namespace, *arguments)
