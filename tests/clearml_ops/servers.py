"""Provides servers for the tests, all on loopback: scripted ones, a replay of a real one, and perhaps a live one."""

import ipaddress
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import requests

RECORDINGS = Path(__file__).with_name("recordings")
FILES = "http://files.clearml.test"
_VARIABLES = ("API_HOST", "WEB_HOST", "FILES_HOST", "API_ACCESS_KEY", "API_SECRET_KEY")


def _live_environment():
    """Return the CLEARML_* variables if all are set and name only loopback hosts, and otherwise None."""
    environment = {f"CLEARML_{name}": os.environ.get(f"CLEARML_{name}", "") for name in _VARIABLES}
    hosts = [urlsplit(value).hostname for name, value in environment.items() if name.endswith("HOST")]
    try:
        on_loopback = all(host == "localhost" or ipaddress.ip_address(host).is_loopback for host in hosts)
    except ValueError:
        return None
    return environment if on_loopback and all(environment.values()) else None


LIVE = _live_environment()


@contextmanager
def serving(answer):
    """Serve `answer(request)`, which gives a status, a body (bytes or JSON) and perhaps headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = SimpleNamespace(path=self.path, body=body, method=self.command, headers=self.headers)
            request.authorization = self.headers.get("Authorization")
            server.requests.append(request)
            status, content, *extra = answer(request)
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": len(content)} | dict(*extra)).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_DELETE = do_POST  # noqa: N815

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def data(**fields):
    """Return a successful answer of ClearML's API with these fields."""
    return 200, {"meta": {"result_code": 200}, "data": fields}


def recorded_error(code):
    """Return a real server's answer for a status and a subcode, such as "401/22"."""
    exchange = json.loads((RECORDINGS / "errors.json").read_text())[code]
    return exchange["status"], exchange["response"]


class Replay:
    """Answers as ClearML server 2.3.0 answered. To record again, see docs/clearml.md."""

    path = RECORDINGS / "contract.jsonl"

    def __init__(self):
        self.recording = bool(LIVE and os.environ.get("MLKIT_RECORD"))
        lines = [] if self.recording else self.path.read_text(encoding="utf-8").splitlines()
        self.exchanges = {self._key(each["path"], each["request"]): each for each in map(json.loads, lines)}

    def __call__(self, request):
        body = json.loads(request.body)
        key = self._key(request.path, body)
        if self.recording and key not in self.exchanges:
            self.exchanges[key] = self._ask_live(request.path, body)
            lines = (json.dumps(each, ensure_ascii=False, separators=(",", ":")) for each in self.exchanges.values())
            self.path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        if key not in self.exchanges:
            return 418, {"meta": {"result_msg": f"not recorded: {key}"}, "data": {}}
        return self.exchanges[key]["status"], {"meta": {}, "data": self.exchanges[key]["data"]}

    @staticmethod
    def _key(path, body):
        return path + json.dumps(body, sort_keys=True)

    @staticmethod
    def _ask_live(path, body):
        keys = LIVE["CLEARML_API_ACCESS_KEY"], LIVE["CLEARML_API_SECRET_KEY"]
        reply = requests.post(LIVE["CLEARML_API_HOST"] + path, json=body, auth=keys, timeout=120)
        anonymous = re.sub(r"by [\w.-]+@[\w.-]+", "by user@host", reply.text.replace(LIVE["CLEARML_FILES_HOST"], FILES))
        anonymous = re.sub(r'"(hostname|python_exec)": ?"[^"]*"', r'"\1":"\1"', anonymous)
        answer = json.loads(anonymous)["data"]
        return {"path": path, "request": body, "status": reply.status_code, "data": answer}
