"""What a cluster can't do is refused before any data is read or any worker starts."""

import json
from pathlib import Path

import pytest

from tests import tiny
from tests.commands import ROOT, free_port, truetune
from tests.processes import Training
from tests.ray_head import ray_head


@pytest.fixture
def job(tmp_path, llama, store):
    return tiny.write_job(tmp_path, llama, tiny.rows(4), mlflow={"tracking_uri": store})


@pytest.fixture
def upload(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(folder)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "output (runs/tiny) would be inside the job's temporary working directory"),
        (["output=/run", "mlflow.tracking_uri=null"], "MLflow's store would be inside the job's temporary"),
        (["mlflow.tracking_uri=sqlite:///my.db"], "output (runs/tiny) and MLflow's store would be inside"),
        (["output=../../../run", "model.name=models/mine/v2"], "As a folder, it is not in the job's upload"),
    ],
)
def test_in_an_upload(cli, job, upload, overrides, message):
    assert message in cli("train", job, *overrides).refusal()
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("override", "needs"),
    [("cluster.workers=4", "4 CPUs, as 4 of 1 CPU"), ("cluster.gpus_per_worker=1", "1 CPU and 1 GPU, as 1 of")],
)
def test_more_than_a_fixed_cluster_has(cluster, job, override, needs):
    message = truetune("train", job, override, env=cluster, expect=2).refusal()
    assert f"the job needs {needs}" in message
    assert "the cluster has 3 CPUs" in message
    assert "Lower cluster.workers" in message
    assert not Path("runs").exists()


@pytest.mark.slow
def test_an_autoscaling_cluster_is_waited_for_unless_it_could_never_be_enough(job, tmp_path):
    """Ray's own autoscaler, with its provider that starts nodes on this machine."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

    port = free_port()
    config = {
        "cluster_name": "test",
        # Under its own name, the provider needs a file that Ray's wheel leaves out.
        "provider": {"type": "external", "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider"}
        | {"use_node_id_as_ip": True, "disable_node_updaters": True, "gcs_address": f"127.0.0.1:{port}"}
        | {"disable_launch_config_check": True, "launch_multiple": True, "head_node_id": FAKE_HEAD_NODE_ID},
        "head_node_type": "ray.head.default",
        "max_workers": 1,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup", "worker_start_ray")},
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "small": {"resources": {"CPU": 1}, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }
    (tmp_path / "scaling.yaml").write_text(json.dumps(config))
    identity = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    switches = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "RAY_NODE_TYPE_NAME": "ray.head.default"}
    switches["PYTHONPATH"] = str(ROOT / "platform")
    options = ["--num-cpus=0", f"--autoscaling-config={tmp_path}/scaling.yaml"]
    with ray_head(*options, environment=identity | switches, port=port) as head:
        # Not submitted: this provider's nodes share the head's folders, and a new one deletes a job's upload.
        refused = truetune("train", job, "cluster.workers=2", env=head.environment, expect=2)
        accepted = truetune("train", job, "cluster.workers=1", env=head.environment)
    assert "and no autoscaler can add enough. Lower cluster.workers" in refused.stderr
    assert "Waiting for the cluster to add nodes: the job needs 1 CPU" in accepted.stderr


@pytest.mark.slow
def test_wait_for_nodes_waits_on_a_fixed_cluster(cluster, job, tmp_path):
    with Training(
        job, tmp_path / "run", "cluster.workers=4", "cluster.wait_for_nodes=true", cluster=cluster
    ) as waiting:
        waiting.wait_until(lambda: "Waiting for the cluster to add nodes" in waiting.stderr, "the notice")
        waiting.process.terminate()
        assert "Interrupted" in waiting.end(1).stderr
