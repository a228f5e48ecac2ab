"""A local server with scripted answers, which stands in for an OpenAI-compatible endpoint."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


def stream(*pieces, finish="stop"):
    """Return the status, type and body of a response that streams some text. Without `finish`, it breaks off."""
    events = [{"choices": [{"delta": {"content": piece}}]} for piece in pieces]
    if finish:
        usage = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
        events += [{"choices": [{"delta": {}, "finish_reason": finish}]}, {"choices": [], "usage": usage}]
    lines = [f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events]
    if finish:
        lines.append("data: [DONE]\n\n")
    return 200, "text/event-stream", ": comment\n\n" + "".join(lines)


def events(*deltas, finish="stop"):
    """Return the status, type and body of a response that streams the given deltas."""
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"finish_reason": finish}]})
    return 200, "text/event-stream", "".join(f"data: {json.dumps(each)}\n\n" for each in chunks)


def refusal(message, status=400):
    """Return the status, type and body of an error in OpenAI's form."""
    return status, "application/json", json.dumps({"error": {"message": message}})


@pytest.fixture
def endpoint(mlkit, monkeypatch):
    """Yield a server that is registered as `remote`. It records its `calls`, and responds with `answer(body)`."""

    class Backend(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.calls.append((self.path, self.headers["Authorization"], body))
            status, kind, text = server.answer(body)
            self.send_response(status)
            for name, value in {"Content-Type": kind, **server.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Backend) as server:
        server.calls = []
        server.headers = {}
        server.answer = lambda body: stream("Gr", "üß", "e. END more", finish="length")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("TEST_KEY", "sk-secret")
        url = f"http://127.0.0.1:{server.server_port}/v1/"
        mlkit("models register", "remote", url=url, model="big", api_key_env="TEST_KEY")
        yield server
        server.shutdown()
