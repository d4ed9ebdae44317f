"""vLLM's server on loopback: the real one if TRUETUNE_TEST_VLLM names its program, and else a stand-in.

The stand-in samples with transformers and PEFT. The same tests run on both, which is what keeps it true.
"""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import requests
import torch
from peft import PeftModel

from tests import plain
from tests.processes import kill

PROGRAM = os.environ.get("TRUETUNE_TEST_VLLM")
LONGEST = 512


class StandIn(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, model, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.base, self.models, self.busy = str(model), {str(model): plain.load(model)}, threading.Lock()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, route, body):
        if route == "models":
            card = {"root": self.base, "max_model_len": LONGEST}
            parents = {name: None if name == self.base else self.base for name in self.models}
            return 200, {"data": [card | {"id": name, "parent": parent} for name, parent in parents.items()]}
        if route == "load_lora_adapter":
            if body["lora_name"] in self.models:
                return 400, {"error": {"message": "already loaded"}}
            self.models[body["lora_name"]] = PeftModel.from_pretrained(plain.load(self.base), body["lora_path"]).eval()
            return 200, {}
        if (name := body.get("model") or body["lora_name"]) not in self.models:
            return 404, {"error": {"message": f"The model `{name}` does not exist."}}
        if route == "unload_lora_adapter":
            del self.models[name]
            return 200, {}
        return 200, {"choices": [complete(self.models[name], body)]}


@torch.no_grad()
def complete(model, body):
    tokens, logprobs, top, past, fed = [], [], [], None, body["prompt"]
    draws = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))  # a real server's batches vary too
    while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in body["stop_token_ids"]):
        output = model(torch.tensor([fed]), past_key_values=past)
        every, past = (output.logits[0, -1] / (body["temperature"] or 1)).log_softmax(-1), output.past_key_values
        fed = [int(every.exp().multinomial(1, generator=draws) if body["temperature"] else every.argmax())]
        tokens, logprobs, top = tokens + fed, [*logprobs, float(every[fed])], [*top, {"a": float(every.max())}]
    return {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs, "top_logprobs": top}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        with self.server.busy:
            status, content = self.server.answer(self.path.removeprefix("/v1/"), body)
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


class Real:
    def __init__(self, model, port, *flags):
        command = [PROGRAM, "serve", str(model), "--host=127.0.0.1", f"--port={port}", f"--max-model-len={LONGEST}"]
        command += ["--enable-lora", "--enforce-eager", "--logprobs-mode=processed_logprobs", "--dtype=bfloat16"]
        command += flags
        env = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
        env |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
        self.process = subprocess.Popen(command, env=os.environ | env)
        while self.process.poll() is None:
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/v1/models", timeout=60)
                return
            time.sleep(0.5)
        raise RuntimeError("vLLM didn't start")

    def stop(self):
        import psutil

        kill([own := psutil.Process(self.process.pid), *own.children(recursive=True)])
        self.process.wait()


class Vllm:
    def __init__(self, model, flags, is_real):
        self.flags, self.kind = flags, Real if is_real else StandIn
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.model, self.port = model, probe.getsockname()[1]
        self.url, self.running = f"http://127.0.0.1:{self.port}", None

    def start(self):
        self.running = self.running or self.kind(self.model, self.port, *self.flags)

    def stop(self):
        if self.running:
            self.running.stop()
        self.running = None

    def adapters(self):
        return [
            each["id"] for each in requests.get(f"{self.url}/v1/models", timeout=60).json()["data"] if each["parent"]
        ]


@contextmanager
def vllm_server(model, flags=(), is_real=PROGRAM):
    """Only the real one takes `flags`."""
    (server := Vllm(model, flags, is_real)).start()
    try:
        yield server
    finally:
        server.stop()
