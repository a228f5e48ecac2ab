"""ClearML's REST API and its file server."""

import base64
import json
import shutil
import tempfile
import threading
import time
import uuid
import warnings
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from requests import Response
from tenacity import RetryCallState, retry, retry_if_exception_type
from urllib3.exceptions import InsecureRequestWarning, InvalidHeader
from urllib3.util import Retry

from clearml_ops.server.settings import SETUP_HINT, ServerSettings
from mlkit_core.errors import BadInput, Failed, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.http import Bearer
from mlkit_core.text import shortened

CONNECT_SECONDS = 2.5
PROMPT_SECONDS, PING_SECONDS = 2.0, 7.0
"""A call that takes longer than the first makes the client ask, beside it, whether the server is alive at all."""
PATIENT_SECONDS = 300.0
TRIES, FIRST_BACKOFF_SECONDS, MAX_RETRY_AFTER_SECONDS = 3, 0.25, 60
RETRY_WITHIN_SECONDS = 3.0
"""No new try begins later than this unless the server names a time, so a dead server is known within ten seconds."""

_TRANSIENT = (429, 500, 502, 503, 504)
_UNKNOWN_ID = (101, 201, 401)
_renewed: dict[str, str] = {}
"""The newest token for each configured one. It outlives a client, as a server's tool calls need."""


def _pause(state: RetryCallState) -> float:
    named: float | None = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    return FIRST_BACKOFF_SECONDS * 3 ** (state.attempt_number - 1) if named is None else named


def _gives_up(state: RetryCallState) -> bool:
    is_named = getattr(state.outcome and state.outcome.exception(), "retry_after", None) is not None
    room = MAX_RETRY_AFTER_SECONDS if is_named else RETRY_WITHIN_SECONDS - (state.seconds_since_start or 0)
    return state.attempt_number >= TRIES or _pause(state) > room


class Client:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._token = _renewed.get(settings.token or "", settings.token)
        self._http = requests.Session()
        if settings.verify is False:
            warnings.filterwarnings("ignore", category=InsecureRequestWarning)

    @retry(retry=retry_if_exception_type(Unavailable), stop=_gives_up, wait=_pause, reraise=True)
    def call(self, endpoint: str, **body: Any) -> dict[str, Any]:
        """For reads, and for writes that are safe to repeat."""
        return self.call_once(endpoint, **body)

    def call_once(self, endpoint: str, **body: Any) -> dict[str, Any]:
        return self._call(endpoint, json.dumps(body), "application/json")

    def add_events(self, events: list[dict[str, Any]]) -> None:
        if events:
            self._call("events.add_batch", "\n".join(map(json.dumps, events)), "application/json-lines")

    def fetch(self, url: str) -> Response:
        """Begin a download."""
        return self._to_file_server("GET", url, stream=True)

    def delete(self, url: str) -> None:
        with suppress(requests.RequestException):
            self._to_file_server("DELETE", url)

    def upload(self, source: Path, url: str) -> None:
        root = next((each for each in self.settings.file_servers if self._is_under(url, each)), None)
        root, boundary = root or "{}://{}".format(*urlsplit(url)), uuid.uuid4().hex
        name, headers = unquote(url.removeprefix(root)), {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        # Built on disk, because requests would hold a form in memory.
        with tempfile.TemporaryFile() as form, source.open("rb") as content:
            form.write(
                f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"; filename="file"\r\n\r\n'.encode()
            )
            shutil.copyfileobj(content, form)
            form.write(f"\r\n--{boundary}--\r\n".encode())
            try:
                response = self._to_file_server("POST", f"{root}/", data=form, headers=headers)
            except requests.RequestException as error:
                raise Unavailable(
                    "upload_failed", f"The upload to {root} failed: {_trouble(error)}.", "Try again."
                ) from error
        if not response.ok:
            kind = Unavailable if response.status_code in _TRANSIENT else Failed
            message = f"The upload to {root} failed: HTTP {response.status_code} {response.reason}."
            raise kind("upload_failed", message, "Check the file server, and CLEARML_FILES_HOST.")

    def _to_file_server(self, method: str, url: str, **options: Any) -> Response:
        """The token goes to the configured file servers and to no other host."""

        def send(token: str | None) -> Response:
            if "data" in options:
                options["data"].seek(0)
            timeout = (2 * CONNECT_SECONDS, PATIENT_SECONDS / 5)
            return self._http.request(
                method, url, auth=Bearer(token), timeout=timeout, verify=self.settings.verify, **options
            )

        if not any(self._is_under(url, root) for root in self.settings.file_servers):
            return send(None)
        response = send(self._token or self._log_in())
        if response.status_code == 401 and self.settings.keys:
            response.close()
            self._token = None
            response = send(self._log_in())
        return response

    @staticmethod
    def _is_under(url: str, root: str) -> bool:
        ours, theirs = urlsplit(root), urlsplit(requests.Request("GET", url).prepare().url or "")
        same_host = (theirs.scheme, theirs.netloc.lower()) == (ours.scheme, ours.netloc.lower())
        return same_host and theirs.path.startswith(f"{ours.path}/")

    def _log_in(self) -> str:
        self._token = str(self.call("auth.login")["token"])
        return self._token

    def _call(self, endpoint: str, body: str, content_type: str) -> dict[str, Any]:
        keys, configured = self.settings.keys, self.settings.token
        if configured and not keys and endpoint != "auth.login" and _is_half_spent(self._token or ""):
            _renewed[configured] = self._log_in()
        response = self._post(endpoint, body, content_type)
        if response.status_code == 401 and self._token and keys:
            self._token = None  # it has expired; the keys work on any call
            response = self._post(endpoint, body, content_type)
        return self._data(endpoint, response)

    def _post(self, endpoint: str, body: str, content_type: str) -> Response:
        retry_after = None
        try:
            response = self._send_patiently(endpoint, body, content_type)
            if response.status_code not in _TRANSIENT:
                return response
            trouble = f"it answers with HTTP {response.status_code}"
            with suppress(KeyError, InvalidHeader):
                retry_after = Retry().parse_retry_after(response.headers["Retry-After"])
                trouble += f", and asks to be left for {retry_after:.0f} s"
        except requests.exceptions.SSLError as error:
            hint = "Check the address, or give its CA bundle as verify_certificate or REQUESTS_CA_BUNDLE."
            raise Misconfigured("tls_failed", f"TLS to {self.settings.api} failed.", hint) from error
        except requests.RequestException as error:
            trouble = _trouble(error)
        outage = Unavailable(
            "server_unavailable",
            f"The ClearML server at {self.settings.api} is not available: {trouble}.",
            "Try again later, or use --source local for this machine's runs.",
        )
        vars(outage)["retry_after"] = retry_after
        raise outage

    def _send_patiently(self, endpoint: str, body: str, content_type: str) -> Response:
        answer = self._send(endpoint, body, content_type, PATIENT_SECONDS)
        if not wait([answer], PROMPT_SECONDS).done:
            ping = self._send("debug.ping", "{}", "application/json", PING_SECONDS)
            wait([answer, ping], return_when="FIRST_COMPLETED")
            if not answer.done() and (ping.exception() or ping.result().status_code >= 500):
                raise requests.ReadTimeout
        return answer.result()

    def _send(self, endpoint: str, body: str, content_type: str, seconds: float) -> Future[Response]:
        """In a thread that nothing waits for at exit, as an executor would."""
        # The keys are sent on each call, which saves the round trip of logging in.
        keys, future = self.settings.keys, Future[Response]()
        auth: Any = (keys[0].encode(), keys[1].encode()) if keys and not self._token else Bearer(self._token)
        options: Any = {"auth": auth, "timeout": (CONNECT_SECONDS, seconds), "verify": self.settings.verify}

        def send() -> None:
            try:
                url, headers = f"{self.settings.api}/{endpoint}", {"Content-Type": content_type}
                future.set_result(self._http.post(url, data=body, headers=headers, **options))
            except Exception as error:  # noqa: BLE001 - raised by `result`
                future.set_exception(error)

        threading.Thread(target=send, daemon=True).start()
        return future

    def _data(self, endpoint: str, response: Response) -> dict[str, Any]:
        api = self.settings.api
        if response.status_code == 401:
            raise Misconfigured("bad_credentials", f"The ClearML server at {api} refuses the credentials.", SETUP_HINT)
        try:
            reply = response.json()
            meta, data = dict(reply["meta"]), dict(reply["data"])
        except (ValueError, KeyError, TypeError):
            if response.status_code != 403:
                message = f"{api} does not answer like ClearML's API (HTTP {response.status_code})."
                hint = "Give the API server's address, usually port 8008 or api.…, not the web app's."
                raise Misconfigured("not_a_clearml_server", message, hint) from None
            meta, data = {"result_msg": " ".join(response.text.split()) or "HTTP 403"}, {}
        if response.ok and not data.get("errors"):
            return data
        said = data.get("errors_info") or data.get("errors") or meta.get("result_msg")
        message = f"ClearML refused {endpoint}: {shortened(str(said), 300).rstrip('.')}."
        if response.status_code == 403:
            raise Misconfigured("forbidden", message, "Ask the server's administrator for that permission.")
        if response.status_code == 400 and meta.get("result_subcode") in _UNKNOWN_ID:
            raise NotFound("not_found", message, "Check the id.")
        if response.status_code == 400:
            raise BadInput("server_refused", message, "Check the arguments.")
        raise MlkitError("server_refused", message, "Check the server's version and its log.")


def _is_half_spent(token: str) -> bool:
    """A token can be traded for a new one only while it is valid."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return bool((claims.get("iat", claims["exp"] - 3600) + claims["exp"]) / 2 < time.time())
    except (ValueError, LookupError, TypeError, AttributeError):
        return False


def _trouble(error: requests.RequestException) -> str:
    if isinstance(error, requests.exceptions.ProxyError):
        return "the proxy does not reach it"
    return "it does not answer" if isinstance(error, requests.Timeout) else "the connection failed"
