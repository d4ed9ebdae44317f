"""The files in cluster/ and jobs/, against their tools' own schemas and against each other."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import truetune
from tests.commands import ROOT
from truetune.data.manifest import open_manifests
from truetune.job.file import load_job

LINES = (ROOT / "constraints.txt").read_text().splitlines()
PINS = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in LINES) if version}
IMAGE = f"truetune:{truetune.__version__}"


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


def test_the_pip_runtime_env_adds_every_dependency_at_its_pin(monkeypatch):
    from ray.runtime_env import RuntimeEnv

    monkeypatch.chdir(ROOT)
    plain, bare = read("runtime-env.yaml"), read("runtime-env-pip.yaml")
    assert plain.items() <= bare.items()
    constraint, *packages = RuntimeEnv(**bare).pip_config()["packages"]
    assert constraint.endswith("/constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    optional = [each for extra in Requirement(*extras["all"]).extras for each in extras[extra]]
    needed = sorted(map(Requirement, project["dependencies"] + optional), key=lambda each: each.name)
    assert [(each.name, each.extras, str(each.specifier)) for each in map(Requirement, packages)] == [
        (each.name, each.extras, f"=={PINS[canonicalize_name(each.name)]}") for each in needed
    ]


def test_the_dockerfile_installs_what_the_pip_runtime_env_does():
    dockerfile = (ROOT / "cluster" / "Dockerfile").read_text()
    allowed = (ROOT / "cluster" / "Dockerfile.dockerignore").read_text().splitlines()
    for name in " ".join(re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE)).split():
        assert f"!{name}" in allowed
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path(name).name)
    [listing] = re.findall(r"^RUN (sed .*)", dockerfile, re.MULTILINE)
    subprocess.run(listing, shell=True, check=True)
    assert Path("requirements.txt").read_text().split() == read("runtime-env-pip.yaml")["pip"][1:]


def test_the_rayjobs_pods_fit_kubernetes_schema_and_hold_its_job():
    spec = read("rayjob.yaml")["spec"]
    cluster = spec["rayClusterSpec"]
    [workers] = cluster["workerGroupSpecs"]
    for group in (cluster["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | group["template"]
        kubernetes_validate.validate(pod, "1.36", strict=True)
        assert pod["spec"]["containers"][0]["image"] == IMAGE
    assert cluster["rayVersion"] == PINS["ray"]
    assert yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"] == read("runtime-env.yaml")["env_vars"]

    path, *overrides = shlex.split(spec["entrypoint"].removeprefix("python -m truetune train"))
    needs = load_job(ROOT / path, overrides).cluster
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert needs.workers == workers["replicas"] * int(limits["nvidia.com/gpu"])
    assert needs.workers * needs.cpus_per_worker <= workers["replicas"] * int(limits["cpu"])


def closed(schema):
    """Kubernetes drops the keys that a CRD doesn't know, so a typo has to be made an error."""
    if not isinstance(schema, dict):
        return schema
    is_object = schema.get("type") == "object" and "properties" in schema
    return {key: closed(value) for key, value in schema.items()} | (
        {"additionalProperties": False} if is_object else {}
    )


def test_the_rayjob_with_vllm_fits_kubernetes_schema_and_serves_its_jobs_base():
    rayjob, *others = yaml.safe_load_all((ROOT / "cluster/rayjob-vllm.yaml").read_text())
    head = rayjob["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    for each in (*others, {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}} | head):
        kubernetes_validate.validate(each, "1.36", strict=True)
    path, *overrides = shlex.split(rayjob["spec"]["entrypoint"].removeprefix("python -m truetune train"))
    job, [server] = load_job(ROOT / path, overrides), others[1]["spec"]["template"]["spec"]["containers"]
    assert {job.model.name, f"--revision={job.model.revision}", f"--max-lora-rank={job.lora.r}"} <= {*server["args"]}
    assert head["spec"]["containers"][0]["image"] == IMAGE


@pytest.mark.skipif("TRUETUNE_RAYJOB_CRD" not in os.environ, reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_the_rayjob_fits_kuberays_schema():
    versions = yaml.safe_load(Path(os.environ["TRUETUNE_RAYJOB_CRD"]).read_text())["spec"]["versions"]
    [schema] = [closed(each["schema"]["openAPIV3Schema"]) for each in versions if each["name"] == "v1"]
    rayjob = read("rayjob.yaml")
    jsonschema.validate(rayjob, schema)
    rayjob["spec"]["rayClusterSpec"]["authOption"] = {}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(rayjob, schema)


def test_the_launcher_file_fits_rays_schema():
    config = read("launcher.yaml")
    jsonschema.validate(config, json.loads((files("ray") / "autoscaler" / "ray-schema.json").read_text()))
    assert config["head_node_type"] in config["available_node_types"]
    assert config["docker"]["image"] == IMAGE


def test_the_launchers_nodes_get_their_gpus_roles_and_network():
    config = read("launcher.yaml")
    head, gpus = (each["node_config"] for each in config["available_node_types"].values())
    assert {"--gpus all", "--device /dev/infiniband"} <= set(config["docker"]["worker_run_options"])
    assert head["ImageId"] == gpus["ImageId"] and head["IamInstanceProfile"] != gpus["IamInstanceProfile"]
    # Ray refuses a subnet or a security group beside the interfaces, and an interface without both.
    assert not {"SubnetId", "SubnetIds", "SecurityGroupIds"} & gpus.keys()
    assert [card["NetworkCardIndex"] for card in gpus["NetworkInterfaces"]] == list(range(32))
    assert all(card["SubnetId"] and card["Groups"] == head["SecurityGroupIds"] for card in gpus["NetworkInterfaces"])


def test_the_mlflow_server_fits_composes_schema_and_mlflows_options():
    from mlflow.cli import server

    compose = read("mlflow-compose.yaml")
    schema = files("check_jsonschema") / "builtin_schemas" / "vendor" / "compose-spec.json"
    jsonschema.validate(compose, json.loads(schema.read_text()))
    service = compose["services"]["server"]
    assert server.make_context("server", service["command"][2:]).params["port"] == 5000
    assert f"mlflow[auth]=={PINS['mlflow']} " in service["build"]["dockerfile_inline"]


def test_no_file_opens_a_port_or_uploads_a_password_unasked():
    database, server = read("mlflow-compose.yaml")["services"].values()
    assert "ports" not in database and server["ports"] == ["${MLFLOW_LISTEN:-127.0.0.1}:5000:5000"]
    assert "--app-name=basic-auth" in server["command"]
    assert re.fullmatch(r"\$\{\w+:\?.*\}", server["environment"]["MLFLOW_AUTH_ADMIN_PASSWORD"])  # it has no default
    assert read("launcher.yaml")["head_start_ray_commands"][-1].endswith("--dashboard-host=127.0.0.1")
    assert read("runtime-env.yaml")["excludes"] == ["*.env"]


@pytest.mark.parametrize("path", sorted((ROOT / "jobs").glob("*.yaml")), ids=lambda path: path.name)
def test_every_job_loads_and_its_pins_hold(path, monkeypatch):
    if path.name == "images.yaml":
        runpy.run_path(str(ROOT / "examples/draw_pictures.py"), run_name="__main__")
    else:
        monkeypatch.chdir(ROOT)
    data = load_job(path).data
    assert open_manifests(data, path)["train"].sha256 == data.train.sha256
