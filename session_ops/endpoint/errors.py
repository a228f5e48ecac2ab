"""Gives mlkit's errors the form and the HTTP status that OpenAI's clients expect."""

from typing import Any

from mlkit_core.errors import BadInput, Misconfigured, MlkitError, NotFound, Unavailable


class BadParameter(BadInput):
    """Says that one parameter of a request is wrong, or is not supported."""

    def __init__(self, parameter: str, message: str, hint: str, code: str = "invalid_value") -> None:
        super().__init__(code, message, hint)
        self.parameter = parameter


def unsupported(parameter: str, why: str = "", hint: str = "Leave it out.") -> BadParameter:
    """Return the error for a parameter that would change the reply if the server knew it. `why` ends the sentence."""
    message = f"The parameter {parameter} is not supported {why}".rstrip()
    return BadParameter(parameter, f"{message}.", hint, code="unsupported_parameter")


def status_of(error: MlkitError) -> int:
    """Return the HTTP status of an error. Clients retry 429 and 500, so a request that can never fit gets 400."""
    if isinstance(error, NotFound):
        return 404
    if isinstance(error, Unavailable):
        return 429
    is_clients_fault = isinstance(error, BadInput | Misconfigured) or error.code == "does_not_fit"
    return 400 if is_clients_fault else 500


def describe_error(error: MlkitError) -> dict[str, Any]:
    """Return the object that a response has under the key "error"."""
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status_of(error), "invalid_request_error")
    parameter = error.parameter if isinstance(error, BadParameter) else None
    return {"message": str(error), "type": kind, "param": parameter, "code": error.code}
