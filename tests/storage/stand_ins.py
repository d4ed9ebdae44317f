"""Servers on 127.0.0.1 that fail on cue: a model hub, and a proxy in front of the S3 server."""

import hashlib
import http.client
import json
import re
import threading
import time
from base64 import b64decode
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "0123"
HANG_UP, CUT_SHORT = "hang up", "cut short"  # faults, beside any HTTP status


@dataclass
class Cue:
    pattern: str
    fault: int | str
    times: float


class StandIn:
    """A subclass's `answer` returns the status, headers and body for a request that no cue applies to."""

    def __init__(self):
        self.cues, self.requests, self.sent, self._lock = [], [], [], threading.Lock()

    def fail(self, pattern, fault, times=float("inf")):
        """Makes the next requests whose "METHOD path" matches fail. The returned cue counts down its `times`."""
        self.cues.append(cue := Cue(pattern, fault, times))
        return cue

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            for cue in self.cues:
                if cue.times and re.search(cue.pattern, request):
                    cue.times -= 1
                    return cue.fault

    @contextmanager
    def serving(self):
        with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
            server.stand_in, self.url = self, f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        stand_in, self.close_connection = self.server.stand_in, True
        body, fault = self.body(), stand_in.fault_for(request := f"{self.command} {self.path}")
        if fault == HANG_UP:
            return
        status, headers, content = (fault, {}, b"") if isinstance(fault, int) else stand_in.answer(self, body)
        stand_in.sent.append((request, len(content)))
        with suppress(ConnectionError):
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content[: len(content) // 2] if fault == CUT_SHORT else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = respond

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)


class Hub(StandIn):
    """Has `files` as org/model, a model or a data set. org/gated needs terms accepted, and there is no other."""

    def __init__(self, files):
        super().__init__()
        self.files, self.card = files, {}

    def answer(self, request, body):
        path = urlsplit(request.path).path
        if "org/gated" in path:
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        path += "/revision/main" * path.endswith("org/model")
        if not (asked := re.search(r"org/model/(resolve|tree|revision)/([^/]+)/?(.*)", path)):
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        kind, revision, name = asked.groups()
        if revision not in ("main", COMMIT):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        ids = {name: hashlib.sha1(content).hexdigest() for name, content in self.files.items()}
        if kind == "revision":
            return 200, {}, json.dumps({"id": "org/model", "sha": COMMIT, "cardData": self.card}).encode()
        if kind == "tree":
            tree = [{"type": "file", "path": name, "size": len(self.files[name]), "oid": ids[name]} for name in ids]
            return 200, {}, json.dumps(tree).encode()
        if name not in ids:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, b""
        return 200, {"X-Repo-Commit": COMMIT, "ETag": f'"{ids[name]}"'}, self.files[name]


class WritableHub(StandIn):
    """Has one repository, org/new, once it is made. Weights come through Git LFS, as on the hub."""

    def __init__(self):
        super().__init__()
        self.private, self.files, self._blobs = None, {}, {}

    def answer(self, request, body):
        if request.command == "PUT":
            self._blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}, b""
        if request.headers["Authorization"] != "Bearer writer":
            return 401, {}, b""
        route = urlsplit(request.path).path.removesuffix("/main").rpartition("/")[2]
        sent = list(map(json.loads, body.splitlines()))
        if route == "create" and self.private is not None:
            return 409, {}, json.dumps({"url": f"{self.url}/org/new"}).encode()
        return 200, {}, json.dumps(self._do(route, *sent)).encode()

    def _do(self, route, first=None, *rest):
        if route == "create":
            self.private = first.get("private", first.get("visibility") == "private")
            return {"url": f"{self.url}/org/new"}
        if route == "preupload":
            modes = {x["path"]: "lfs" if x["path"].endswith(("tensors", "gguf")) else "regular" for x in first["files"]}
            return {"files": [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in modes]}
        if route == "batch":
            return {"objects": [x | {"actions": {"upload": {"href": f"{self.url}/blob"}}} for x in first["objects"]]}
        for kind, value in ((line["key"], line["value"]) for line in rest):
            if kind == "deletedFile":
                del self.files[value["path"]]
            else:
                self.files[value["path"]] = self._blobs[value["oid"]] if "oid" in value else b64decode(value["content"])
        about = {"id": "org/new", "private": self.private, "siblings": [{"rfilename": name} for name in self.files]}
        return about | {"sha": COMMIT, "commitOid": COMMIT, "commitUrl": f"{self.url}/org/new/commit/{COMMIT}"}


class S3Proxy(StandIn):
    """Passes requests on to the S3 server at `endpoint`.

    With a `prefix`, it is a role that may use only that: it can't see the bucket, list anything else, or learn from a
    read that a key is missing.
    """

    prefix = None
    bytes_per_second = float("inf")  # of each upload

    def __init__(self, endpoint):
        super().__init__()
        self._endpoint = urlsplit(endpoint).netloc

    def answer(self, request, body):
        url, refusal = urlsplit(request.path), (403, {}, b"<Error><Code>AccessDenied</Code></Error>")
        key = unquote(url.path).lstrip("/").partition("/")[2]
        named = [key] if key else parse_qs(url.query).get("prefix") or re.findall("<Key>(.*?)<", body.decode())
        if self.prefix and not all(name.startswith(self.prefix) for name in named or [""]):
            return refusal
        time.sleep(len(body) / self.bytes_per_second)
        connection = http.client.HTTPConnection(self._endpoint)
        try:
            headers = {name: value for name, value in request.headers.items() if name.lower() != "transfer-encoding"}
            connection.request(request.command, request.path, body, headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return refusal if self.prefix and response.status == 404 else (response.status, headers, response.read())
        finally:
            connection.close()
