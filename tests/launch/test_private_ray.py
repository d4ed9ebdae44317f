"""With no cluster to join, on a terminal."""

import ipaddress
import json
import os
import pty
import signal
import subprocess
import sys
import threading
from pathlib import Path

import mlflow
import psutil

from tests import tiny
from tests.commands import HUNG, TRUETUNE, logged, wait_for
from truetune.launch.cluster.private_ray import private_ray

# Loaded into every Python process of the run: it notes each address that one looks up or connects to.
WATCHER = """
import sys

def note(event, arguments):
    if event == "socket.getaddrinfo" or (event in ("socket.connect", "socket.sendto") and type(arguments[1]) is tuple):
        with open({path!r}, "a") as file:
            print(arguments[0] if event == "socket.getaddrinfo" else arguments[1][0], file=file)

sys.addaudithook(note)
"""


def is_loopback(host):
    return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback


def test_private_ray_keeps_to_loopback_and_saves_and_is_gone_after_ctrl_c(tmp_path, llama):
    job = tiny.write_job(tmp_path, llama, tiny.rows(20), lora={}, train={"max_steps": 100_000})
    (tmp_path / "sitecustomize.py").write_text(WATCHER.format(path=str(tmp_path / "hosts")))
    # The command has to turn these off by itself.
    unset = ("RAY_USAGE_STATS_ENABLED", "MLFLOW_DISABLE_TELEMETRY", "CI", "PYTEST_CURRENT_TEST")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"PYTHONPATH": str(tmp_path), "TERM": "xterm", "COLUMNS": "120"}
    ours, theirs = pty.openpty()
    command = [*TRUETUNE, "train", job, "cluster.workers=3", "train.packs_per_step=3"]
    process = subprocess.Popen(command, env=environment, stderr=theirs, start_new_session=True)
    screen = bytearray()
    threading.Thread(target=lambda: any(screen.extend(os.read(ours, 4096)) for _ in iter(int, 1)), daemon=True).start()
    try:
        wait_for(lambda: b"tokens/s" in screen or process.poll() is not None, "the first step")
        assert process.poll() is None, screen.decode()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        pids = {member.pid for member in family}
        listening = [each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN" and each.pid in pids]

        client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/runs/mlflow.db")
        experiment = client.get_experiment_by_name("truetune").experiment_id
        wait_for(lambda: "loss" in client.search_runs([experiment])[0].data.metrics, "metrics while the run goes on")

        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(HUNG) == 1, screen.decode()
    finally:
        process.kill()

    assert len(family) > 5
    assert [member for member in family if member.is_running() and member.status() != "zombie"] == []
    assert listening
    assert all(map(is_loopback, listening)), listening
    hosts = set((tmp_path / "hosts").read_text().split())
    assert hosts
    assert all(map(is_loopback, hosts)), hosts

    # Steps go by far too quickly for the signal to meet a checkpoint that was due anyway.
    saved = max(Path("runs/tiny/checkpoints").glob("step-*")).name
    assert saved == f"step-{logged('runs/tiny', 'training_step')[-1]['data']['step']:06d}"
    assert b"which is saved" in screen
    assert b"Traceback" not in screen
    assert "━" in screen.decode()
    assert b"step 1/" not in screen
    assert json.loads(Path("runs/tiny/failure.json").read_text())["status"] == "KILLED"
    assert client.search_runs([experiment])[0].info.status == "KILLED"


IN_A_WORKER = """
import json, ray

@ray.remote
def look():
    from pathlib import Path
    from triton import knobs
    return Path("~/.config/gcloud/application_default_credentials.json").expanduser().read_text(), knobs.cache.dir

ray.init()
print(json.dumps(ray.get(look.remote())))
"""


def test_workers_find_the_users_credentials_and_tritons_cache(tmp_path, monkeypatch):
    (credentials := tmp_path / ".config/gcloud/application_default_credentials.json").parent.mkdir(parents=True)
    credentials.write_text("mine")
    monkeypatch.setenv("HOME", str(tmp_path))
    with private_ray(cpus=1, gpus=0) as started:
        said = subprocess.check_output([sys.executable, "-c", IN_A_WORKER], env=os.environ | started(), timeout=HUNG)
    assert json.loads(said.splitlines()[-1]) == ["mine", str(tmp_path / ".triton/cache")]
    assert credentials.read_text() == "mine"  # Ray's own HOME is gone
