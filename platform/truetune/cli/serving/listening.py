"""`truetune serve`: takes the port, loads the model, and answers until it is stopped."""

import os
import socket
import sys
from contextlib import ExitStack, suppress

import uvicorn

from truetune.cli.running import warn
from truetune.cli.serving.api import LOOPBACK, Api
from truetune.cli.serving.opened import OpenedModel
from truetune.cli.serving.responder import Manner, Responder
from truetune.errors import InputError, refusing

API_KEY = "TRUETUNE_SERVE_API_KEY"


def serve_model(name: str, host: str, port: int, trust_remote_code: bool) -> None:
    api_key = os.environ.get(API_KEY)
    if host not in LOOPBACK and not api_key:
        raise InputError(f"--host: others could reach {host}. Set {API_KEY} to the key that they must send.")
    with ExitStack() as stack:
        with refusing(f"Can't listen on {host}, port {port}", "Pass another --port or --host.", OSError):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = stack.enter_context(socket.create_server((host, port), family=family))
        print(f"Loading {name}. Requests wait until it is ready.", file=sys.stderr)
        model = OpenedModel.of(name, trust_remote_code, stack)
        sampler = model.load(sees=bool(model.task.tokenizer.processors[0]), is_fast=True, warn=lambda x: warn([x]))
        responder = Responder(model, sampler)
        responder.respond(responder.text("Hello"), Manner(2))  # the first answer prepares the weights, which takes long
        api = Api(responder, name, api_key)
        server = uvicorn.Server(uvicorn.Config(api.app, log_level="warning"))
        api.is_closing = lambda: server.should_exit
        address = f"[{host}]" if ":" in host else host
        print(f"{name} answers at http://{address}:{listener.getsockname()[1]}/v1 (Ctrl-C ends it).", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            server.run([listener])
