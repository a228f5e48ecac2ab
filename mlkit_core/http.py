"""What mlkit's HTTP clients share."""

from requests import PreparedRequest
from requests.auth import AuthBase


class Bearer(AuthBase):
    """Given even without a token, because requests would otherwise send what it finds in ~/.netrc."""

    def __init__(self, token: str | None) -> None:
        self._token = token

    def __call__(self, request: PreparedRequest) -> PreparedRequest:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token.strip()}"
        return request
