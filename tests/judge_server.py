"""A small OpenAI-compatible server on loopback, whose replies a test chooses."""

import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    number: int  # from 1
    path: str
    authorization: str | None
    body: dict

    @property
    def case(self):
        return json.loads(self.body["messages"][-1]["content"])


@dataclass
class Status:
    code: int
    message: str = "no"
    headers: dict = field(default_factory=dict)


def verdict(score, reason="because"):
    return json.dumps({"score": score, "reason": reason})


def fickle(request):
    """A judge that would give a case another score if it were asked again."""
    return verdict(request.number * 37 % 101 / 100, f"request {request.number}")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        with server.counting:
            request = Request(len(server.requests) + 1, self.path, self.headers["Authorization"], body)
            server.requests.append(request)
        if (reply := server.reply(request)) is None:
            return
        if isinstance(reply, Status):
            status, content = reply, {"error": {"message": reply.message}}
        else:
            status, content = Status(200), {"choices": [{"message": {"role": "assistant", "content": reply}}]}
        with suppress(ConnectionError):
            self.send_response(status.code)
            for name, value in status.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def judge_server(reply=fickle):
    """Yields the server, with its `url` and `requests`. Its `reply` gives a text, a Status, or None to hang up."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.reply, server.requests, server.counting = reply, [], threading.Lock()
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
        server.hang = lambda request: server.closing.wait() and None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
