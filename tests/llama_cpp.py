"""llama.cpp's own server on loopback, for a file that was exported."""

import json
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from tests.commands import free_port, wait_for

needed = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp isn't installed")


@contextmanager
def serving(file, context=256):
    """Yields a function that posts to one of the server's paths."""
    port, log = free_port(), file.with_suffix(".log")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    flags = f"--offline --no-webui --no-warmup --threads 1 --parallel 1 --ctx-size {context}"
    flags += " --flash-attn off -ctk f32 -ctv f32"

    def post(path, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode())
        with opener.open(request, timeout=120) as answer:
            return json.load(answer)

    def is_ready():
        assert server.poll() is None, log.read_text(errors="replace")[-3000:]
        with suppress(OSError):
            return post("tokenize", content="a")

    command = ["llama-server", "--model", file, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            wait_for(is_ready, "llama-server")
            yield post
        finally:
            server.kill()
