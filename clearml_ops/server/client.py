"""ClearML's REST API. Every call here is a read, so each may be tried again."""

import warnings
from typing import Any
from urllib.parse import urlsplit

import requests
from requests import PreparedRequest, Response
from tenacity import retry, retry_if_exception_type, stop_after_attempt, stop_before_delay, wait_exponential
from urllib3.exceptions import InsecureRequestWarning

from clearml_ops.server.settings import SETUP_HINT, ServerSettings
from mlkit_core.errors import BadInput, Misconfigured, MlkitError, NotFound, Unavailable
from mlkit_core.text import shortened

CONNECT_SECONDS = 2.5
PROMPT_SECONDS = 4.0
"""A call that takes longer makes the client ask whether the server is alive at all."""
PATIENT_SECONDS = 300.0
TRIES, FIRST_BACKOFF_SECONDS = 3, 0.25
RETRY_WITHIN_SECONDS = 3.0
"""No new try begins later than this, which keeps the verdict on a dead server under ten seconds."""

_TRANSIENT = (429, 500, 502, 503, 504)
_UNKNOWN_ID = (101, 201, 401)


class Client:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._token = settings.token
        self._http = requests.Session()
        if settings.verify is False:
            warnings.filterwarnings("ignore", category=InsecureRequestWarning)

    def call(self, endpoint: str, **body: Any) -> dict[str, Any]:
        response = self._post(endpoint, body)
        if response.status_code == 401 and self._token and self.settings.keys:
            self._token = None  # it has expired; the keys work on any call
            response = self._post(endpoint, body)
        return self._data(endpoint, response)

    def is_alive(self) -> bool:
        try:
            return self._send("debug.ping", {}, CONNECT_SECONDS).status_code < 500
        except requests.RequestException:
            return False

    def fetch(self, url: str) -> Response:
        """Begin a download. The token goes to the configured file server and to no other host."""
        if not self._is_file_server(url):
            return self._get(url, None)
        response = self._get(url, self._token or self._log_in())
        if response.status_code == 401 and self.settings.keys:
            response.close()
            response = self._get(url, self._log_in())
        return response

    def _log_in(self) -> str:
        self._token = None
        self._token = str(self.call("auth.login")["token"])
        return self._token

    def _is_file_server(self, url: str) -> bool:
        ours, theirs = urlsplit(self.settings.files), urlsplit(requests.Request("GET", url).prepare().url or "")
        same_host = (theirs.scheme, theirs.netloc.lower()) == (ours.scheme, ours.netloc.lower())
        return same_host and theirs.path.startswith(f"{ours.path}/")

    def _get(self, url: str, token: str | None) -> Response:
        timeout, verify = (2 * CONNECT_SECONDS, PATIENT_SECONDS / 5), self.settings.verify
        return self._http.get(url, auth=_Bearer(token), stream=True, timeout=timeout, verify=verify)

    @retry(
        retry=retry_if_exception_type(Unavailable),
        stop=stop_after_attempt(TRIES) | stop_before_delay(RETRY_WITHIN_SECONDS),
        wait=wait_exponential(multiplier=FIRST_BACKOFF_SECONDS, exp_base=3),
        reraise=True,
    )
    def _post(self, endpoint: str, body: dict[str, Any]) -> Response:
        try:
            response = self._send_patiently(endpoint, body)
            if response.status_code not in _TRANSIENT:
                return response
            trouble = f"it answers with HTTP {response.status_code}"
        except requests.exceptions.SSLError as error:
            hint = "Check the address, or give its CA bundle as verify_certificate or REQUESTS_CA_BUNDLE."
            raise Misconfigured("tls_failed", f"TLS to {self.settings.api} failed.", hint) from error
        except requests.RequestException as error:
            trouble = _trouble(error)
        raise Unavailable(
            "server_unavailable",
            f"The ClearML server at {self.settings.api} is not available: {trouble}.",
            "Try again later, or use --source local for this machine's runs.",
        )

    def _send_patiently(self, endpoint: str, body: dict[str, Any]) -> Response:
        try:
            return self._send(endpoint, body, PROMPT_SECONDS)
        except requests.ReadTimeout:
            if not self.is_alive():
                raise
        return self._send(endpoint, body, PATIENT_SECONDS)

    def _send(self, endpoint: str, body: dict[str, Any], seconds: float) -> Response:
        # The keys are sent on each call, which saves the round trip of logging in.
        keys = self.settings.keys
        auth = (keys[0].encode(), keys[1].encode()) if keys and not self._token else _Bearer(self._token)
        url, verify = f"{self.settings.api}/{endpoint}", self.settings.verify
        return self._http.post(url, json=body, auth=auth, timeout=(CONNECT_SECONDS, seconds), verify=verify)  # type: ignore[arg-type]

    def _data(self, endpoint: str, response: Response) -> dict[str, Any]:
        api = self.settings.api
        if response.status_code in (401, 403):
            raise Misconfigured("bad_credentials", f"The ClearML server at {api} refuses the credentials.", SETUP_HINT)
        try:
            reply = response.json()
            meta, data = dict(reply["meta"]), dict(reply["data"])
        except (ValueError, KeyError, TypeError):
            message = f"{api} does not answer like ClearML's API (HTTP {response.status_code})."
            hint = "Give the API server's address, usually port 8008 or api.…, not the web app's."
            raise Misconfigured("not_a_clearml_server", message, hint) from None
        if response.ok and not data.get("errors"):
            return data
        message = f"ClearML refused {endpoint}: {shortened(str(data.get('errors') or meta.get('result_msg')), 300)}."
        if response.status_code == 400 and meta.get("result_subcode") in _UNKNOWN_ID:
            raise NotFound("not_found", message, "Check the id.")
        if response.status_code == 400:
            raise BadInput("server_refused", message, "Check the arguments.")
        raise MlkitError("server_refused", message, "Check the server's version and its log.")


class _Bearer(requests.auth.AuthBase):
    """Given even without a token, because requests would otherwise send what it finds in ~/.netrc."""

    def __init__(self, token: str | None) -> None:
        self._token = token

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token.strip()}"
        return request


def _trouble(error: requests.RequestException) -> str:
    if isinstance(error, requests.exceptions.ProxyError):
        return "the proxy does not reach it"
    return "it does not answer" if isinstance(error, requests.Timeout) else "the connection failed"
