"""A job on a head and two worker nodes that share no disk, against the local run.

The job is submitted from a folder that `truetune init` wrote. One node is killed, and later a new one joins.

python -m tools.several_nodes [KEY=VALUE]...

It needs seaweedfs's `weed`, `ip`, `unshare`, and Linux's user namespaces or root.
"""

import collections
import json
import os
import re
import secrets
import shlex
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests import tiny
from tests.commands import ROOT, truetune, wait_for
from tests.daemons import daemon, end
from tests.finished import LORA, Run, write_job
from tests.mlflow_server import mlflow_server
from tests.ray_head import RAY, STARTED, Head, node_environment
from tests.s3_server import BUCKET, CREDENTIALS, s3_server
from truetune.storage.location import copy_tree, files_in, locate

OURS, HEAD, WORKERS, LATE = "10.77.0.1", "10.77.0.10", ["10.77.0.11", "10.77.0.12"], "10.77.0.13"
KILL_AFTER_STEP = 14
# A metric that holds the two workers that are left until Ray Train, which looks once a minute, finds the new node.
WAITS = f"""
import time
from truetune.storage.location import locate
def waits():
    if len(list(locate("s3://{BUCKET}/run").glob("logs/attempt-*"))) == 2:
        time.sleep(6)
    return 0
"""
BOOT = """
until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done
hostname {name}; ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
ip route add default dev eth0
mount -t tmpfs disk {package}; cd {home}; cp -a . /dev/shm/{name}; mount -t tmpfs disk /tmp
mkdir -p {home}; cp -a /dev/shm/{name}/. {home}; rm -r /dev/shm/{name}; mount -t tmpfs disk /dev/shm; cd {home}
exec {command}
"""


def shell(line):
    subprocess.run(["sh", "-ec", line], check=True)


@contextmanager
def node(scratch, address, token, environment, *options):
    """`ray start` with its own network, processes, /tmp and home, and with the checkout's package hidden."""
    name, home = f"node-{address.rpartition('.')[2]}", scratch / address
    home.mkdir()
    command = [*RAY, "start", "--block", f"--node-ip-address={address}", "--object-store-memory=200000000", *options]
    paths = {"home": shlex.quote(str(home)), "package": shlex.quote(str(ROOT / "platform"))}
    boot = BOOT.format(name=name, address=address, command=shlex.join(command), **paths)
    # The veth pair is made from inside, with its other end in the namespace of this process.
    wire = f"ip link add eth0 type veth peer name {name} netns {os.getpid()}"
    inner = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", boot]
    log = scratch / f"{name}.log"

    def started():
        subprocess.run(["ip", "link", "set", name, "master", "switch", "up"], capture_output=True)
        return STARTED in log.read_text()

    outer = ["unshare", "--net", "sh", "-ec", f"{wire}; exec {shlex.join(inner)}"]
    with daemon(outer, log, started, env=node_environment(home, token) | environment) as process:
        yield process


@contextmanager
def counting_relay(endpoint, fetches):
    """Puts the S3 server on the nodes' network, and counts each node's requests for the base model's weights."""

    def pump(source, target, client=None):
        with suppress(OSError):
            while data := source.recv(2**20):
                if re.match(rb"GET /\w+/base/model.safetensors", data):
                    fetches[client] += 1
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    def relay(connection, client, _server):
        with socket.create_connection(("127.0.0.1", int(endpoint.rpartition(":")[2]))) as upstream:
            for each in (connection, upstream):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(upstream, connection), daemon=True).start()
            pump(connection, upstream, client[0])

    with socketserver.ThreadingTCPServer((OURS, 0), relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://{OURS}:{server.server_address[1]}"
        server.shutdown()


def check(what, holds, otherwise=""):
    print(f"{'ok    ' if holds else 'FAILED'} {what}", flush=True)
    if not holds:
        sys.exit(str(otherwise) or 1)


def events(run, attempt, worker, event_type):
    with suppress(FileNotFoundError):
        lines = (run / f"logs/attempt-{attempt:03d}/worker-{worker}.jsonl").read_bytes().split(b"\n")[:-1]
        return [event["data"] for event in map(json.loads, lines) if event["event_type"] == event_type]
    return []


def main(scratch, stack, overrides):
    shell(
        f"ip link set lo up; ip link add switch type bridge; ip address add {OURS}/24 dev switch; ip link set switch up"
    )
    os.environ.update(storage := stack.enter_context(s3_server(scratch)))
    tracking = stack.enter_context(mlflow_server(scratch, OURS)).uri
    model, bucket = tiny.save_model(scratch / "base"), locate(f"s3://{BUCKET}")
    job = write_job(scratch, model, tracking, LORA)
    truetune("init", upload := scratch / "upload")
    (upload / "waits.py").write_text(WAITS)
    overrides = ["eval.metrics=chrf,waits.py:waits", "scoring.concurrency=1", *overrides]
    truetune("train", job, "cluster.workers=1", *overrides, cwd=upload)
    expected = Run(job, scratch / "run").results()
    print("Trained on one local worker.", flush=True)

    copy_tree(locate(model), bucket / "base")
    for name in ("train.jsonl", "val.jsonl"):
        (bucket / name).upload(scratch / name)
    job = job.rename(upload / job.name)
    fetches, token = collections.Counter(), secrets.token_hex(32)
    shared = {"AWS_ENDPOINT_URL": stack.enter_context(counting_relay(storage["AWS_ENDPOINT_URL"], fetches))}
    options = ["--head", "--num-cpus=0", f"--dashboard-host={HEAD}"]
    client = {"RAY_API_SERVER_ADDRESS": f"http://{HEAD}:8265", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    head = Head(client, stack.enter_context(node(scratch, HEAD, token, shared, *options)))
    joining = [f"--address={HEAD}:6379", "--num-cpus=2"]
    nodes = {address: stack.enter_context(node(scratch, address, token, shared, *joining)) for address in WORKERS}
    print(f"Started a head at {HEAD}, and nodes of 2 CPUs at {' and '.join(WORKERS)}.", flush=True)

    def submit(output):
        places = [f"data.{split}.path={bucket}/{split}.jsonl" for split in ("train", "val")]
        places += [f"model.name={bucket}/base", f"output={output}", "cluster.workers=[2,4]"]
        return head.submit("train", job.name, *places, *overrides, cwd=upload)

    refused = submit("/tmp/run")
    check("an output on the head's own disk is refused", "can't see /tmp/run" in refused.stdout, refused.stdout)

    run = bucket / "run"
    submitted = stack.enter_context(ThreadPoolExecutor()).submit(submit, run)
    stack.callback(end, head.process)  # first, or the pool would wait for the job
    wait_for(lambda: submitted.done() or len(events(run, 1, 0, "training_step")) >= KILL_AFTER_STEP, "steps", pause=0.2)
    check("the job is running", not submitted.done(), submitted.done() and submitted.result().stdout)
    victim = events(run, 1, 0, "state_change")[0]["node"]
    end(nodes[victim])
    print(f"Killed {victim}, the node of worker 0.", flush=True)
    wait_for(lambda: submitted.done() or events(run, 2, 0, "training_step"), "the second attempt", pause=1)
    stack.enter_context(node(scratch, LATE, token, shared, *joining))
    print(f"Started a node at {LATE}.", flush=True)
    outcome = submitted.result()
    print("".join(f"    {line}\n" for line in outcome.stdout.splitlines() if line.strip()), end="")
    check("the job succeeded", outcome.returncode == 0, outcome.stderr)

    attempts = range(1, len(list(run.glob("logs/attempt-*"))) + 1)
    sizes = [data["workers"] for attempt in attempts for data in events(run, attempt, 0, "init")]
    check(f"it went from 4 workers to 2, and grew again: {sizes}", sizes == [4, 2, 4])
    kept = len(events(run, 1, 0, "training_step"))
    check(f"the killed node's log holds {kept} steps", KILL_AFTER_STEP <= kept < 40)
    check(f"each node fetched the weights once: {dict(fetches)}", fetches == dict.fromkeys([HEAD, *WORKERS, LATE], 1))
    copy_tree(run, locate(scratch / "copy"))
    actual = Run(job, scratch / "copy").results()
    for part, name in (("weights", "weights' bytes"), ("summary", "summary"), ("curves", "MLflow curves")):
        check(f"it has the local run's {name}", actual[part] == expected[part])
    files = [*files_in(run).values(), scratch / "mlflow.db", *files_in(scratch / "artifacts").values()]
    everything = outcome.stdout.encode() + b"".join(file.read_bytes() for file in files)
    leaked = [secret for secret in (*CREDENTIALS.values(), token) if secret.encode() in everything]
    check("no credential is in the job's log, the run or MLflow", not leaked)
    check("`truetune verify` passes", "matches its record" in truetune("verify", run, cwd=upload).stdout)


if __name__ == "__main__":
    if os.getpid() != 1:  # in a network and a process table of its own, it can leave nothing behind
        alone = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc", *["--map-root-user"] * bool(os.geteuid())]
        os.execvp("unshare", ["unshare", *alone, sys.executable, "-m", __spec__.name, *sys.argv[1:]])
    os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "HF_HUB_OFFLINE": "1"}
    os.environ.pop("RAY_ADDRESS", None)
    with tempfile.TemporaryDirectory(prefix="nodes-", dir="/tmp") as folder, ExitStack() as stack:
        os.environ["HF_HOME"] = f"{folder}/cache"
        main(Path(folder), stack, sys.argv[1:])
