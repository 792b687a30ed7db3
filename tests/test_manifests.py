"""What a schema cannot say of the manifests in deploy/. With KUBERAY_CRD naming its file, they are held to that too."""

import gzip
import os
import shlex

import jsonschema
import pytest
import yaml

from conf.load import load
from seatrial.__main__ import ROOT

CLUSTER = yaml.safe_load((ROOT / "deploy/cluster.yaml").read_text())
[HEAD] = CLUSTER["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
[WORKER] = CLUSTER["spec"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
START = HEAD["lifecycle"]["postStart"]["exec"]["command"]


def test_a_waiting_worker_gets_the_token_and_the_home_is_on_lasting_storage():
    environment = {entry["name"]: entry for entry in WORKER["env"]}
    assert environment["RAY_AUTH_TOKEN"]["valueFrom"]["secretKeyRef"] == {"name": "seatrial", "key": "RAY_AUTH_TOKEN"}
    volumes = {volume["name"]: volume for volume in CLUSTER["spec"]["headGroupSpec"]["template"]["spec"]["volumes"]}
    [mount] = [x for x in HEAD["volumeMounts"] if environment["SEATRIAL_HOME"]["value"].startswith(x["mountPath"])]
    claim = yaml.safe_load((ROOT / "deploy/storage.yaml").read_text())["metadata"]["name"]
    assert volumes[mount["name"]]["persistentVolumeClaim"]["claimName"] == claim


def test_the_head_starts_the_service_on_the_port_that_is_probed_and_with_the_tested_ray():
    settings = load(None, [word.rstrip(";") for word in shlex.split(START[-1]) if "=" in word])
    ports = {port["name"]: port["containerPort"] for port in HEAD["ports"]}
    assert (ports[HEAD["livenessProbe"]["httpGet"]["port"]], settings.serve.gateways) == (settings.serve.port, 2)
    assert f"ray=={CLUSTER['spec']['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def closed(schema):
    """Kubernetes drops a field that it does not know, so here that is an error."""
    if not isinstance(schema, dict):
        return schema
    inner = {key: closed(value) for key, value in schema.items()}
    return (
        inner | {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else inner
    )


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KUBERAY_CRD names no gzipped definition of RayCluster")
def test_the_cluster_fits_kuberays_schema():
    with gzip.open(os.environ["KUBERAY_CRD"]) as file:
        versions = {version["name"]: version for version in yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]}
    validator = jsonschema.Draft4Validator(closed(versions["v1"]["schema"]["openAPIV3Schema"]))
    assert [error.message for error in validator.iter_errors(CLUSTER)] == []
    assert not validator.is_valid(CLUSTER | {"spec": CLUSTER["spec"] | {"headGroup": {}}})
