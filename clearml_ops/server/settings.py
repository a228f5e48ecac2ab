"""Finds the ClearML server and its credentials where ClearML's SDK looks for them, without importing the SDK."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlkit_core.errors import Misconfigured
from mlkit_core.text import decode_text

HOSTED_API = "https://api.clear.ml"
OFFLINE_VARIABLE = "CLEARML_OFFLINE_MODE"
FILES_ALIAS_VARIABLE = "MLKIT_FILES_ALIAS"
"""A job's script sets this to the address that the task's author has for the file server, if the worker has another."""
SETUP_HINT = "Run clearml-init, or set CLEARML_API_HOST, CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY."

_TRUE_WORDS = ("1", "true", "t", "yes", "y", "on")
_FALSE_WORDS = ("0", "false", "f", "no", "n", "off")
_ADDRESS_SCHEMES = ("http", "https", "s3", "gs", "azure", "file")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Holds the addresses of a ClearML server's API, web app and file server, and how to authenticate to them."""

    api: str
    web: str | None
    files: str
    """Uploads are registered under this address of the file server."""
    own_files: str
    """This machine reaches the file server here. It differs from `files` only in a job, by `FILES_ALIAS_VARIABLE`."""
    file_servers: tuple[str, ...]
    """Only these file servers are sent the token. They are `own_files` and the configured legacy ones."""
    substitutions: tuple[Mapping[str, Any], ...]
    """These are the rules of sdk.storage.path_substitution, which rewrite the start of a stored file's address."""
    default_output: str | None
    """Uploads go here, unless a task or its project names another destination."""
    keys: tuple[str, str] | None = field(repr=False)
    """These are the access key and the secret key."""
    token: str | None = field(repr=False)
    verify: bool | str
    """This says whether to check the server's certificate, or names the CA bundle to check it against."""


def require_settings() -> ServerSettings:
    """Return the server's settings, or raise an error that says why there are none."""
    if settings := find_settings():
        return settings
    if is_offline():
        message = f"{OFFLINE_VARIABLE} is set, so only the local store is used."
        raise Misconfigured("clearml_not_configured", message, "Unset it to reach the server.")
    raise Misconfigured("clearml_not_configured", "ClearML is not configured.", SETUP_HINT)


def is_offline() -> bool:
    """Return whether the environment turns on ClearML's offline mode."""
    return os.environ.get(OFFLINE_VARIABLE, "").strip().lower() in _TRUE_WORDS


def find_settings() -> ServerSettings | None:
    """Return the server's settings, or None if ClearML is not configured or is in offline mode."""
    if is_offline():
        return None
    config = _Configuration()
    api = config.text("API_HOST", "api.api_server", "api.host")
    token = config.text("AUTH_TOKEN")
    access_key = config.text("API_ACCESS_KEY", "api.credentials.access_key")
    secret_key = config.text("API_SECRET_KEY", "api.credentials.secret_key")
    if not (api or access_key or secret_key or token):
        return None
    keys = (access_key, secret_key) if access_key and secret_key else None
    if not (token or keys):
        message = "ClearML is configured without an access key and a secret key."
        raise Misconfigured("no_credentials", message, SETUP_HINT)

    api = _checked_address(api or HOSTED_API)
    web = config.text("WEB_HOST", "api.web_server") or _usual_web_app(api)
    file_server = config.text("FILES_HOST", "api.files_server")
    if not file_server:
        file_server = _usual_file_server(web) if web else api
    file_server = _checked_address(file_server)
    legacy_file_servers = [_checked_address(each) for each in config.items("sdk.storage.http.legacy_fileservers")]

    default_output = config.text("DEFAULT_OUTPUT_URI", "sdk.development.default_output_uri")
    if default_output and default_output.lower() in (*_TRUE_WORDS, *_FALSE_WORDS):
        default_output = None  # The SDK also accepts a boolean here, which names no destination.

    substitutions = [dict(rule) for rule in config.items("sdk.storage.path_substitution")]
    alias = os.environ.get(FILES_ALIAS_VARIABLE)
    if alias:
        substitutions.append({"registered_prefix": f"{alias}/", "local_prefix": f"{file_server}/"})

    return ServerSettings(
        api=api,
        web=web.rstrip("/") if web else None,
        files=alias or file_server,
        own_files=file_server,
        file_servers=(file_server, *legacy_file_servers),
        substitutions=tuple(substitutions),
        default_output=default_output,
        keys=keys,
        token=token,
        verify=_parse_verify(config.text("API_HOST_VERIFY_CERT", "api.verify_certificate")),
    )


class _Configuration:
    """Looks settings up in the environment, which takes precedence, and in ClearML's configuration files."""

    def __init__(self) -> None:
        self._files = [_parse_config_file(path) for path in _config_paths()]

    def text(self, variable: str, *keys: str) -> str | None:
        """Return the first value that is set: CLEARML_`variable`, TRAINS_`variable`, or one of `keys` in a file."""
        from_environment = [os.environ.get(f"{prefix}_{variable}") for prefix in ("CLEARML", "TRAINS")]
        for value in from_environment:
            if value:
                return value
        for file in self._files:
            for key in keys:
                value = file.get(key, None)
                if value not in (None, ""):
                    return str(value)
        return None

    def items(self, key: str) -> list[Any]:
        """Return the list under `key` in the first file that has one, or else an empty list."""
        for file in self._files:
            value = file.get(key, None)
            if isinstance(value, list):
                return list(value)
        return []


def _config_paths() -> list[Path]:
    """Return the configuration file that the environment names, or else those in the home folder."""
    if named := os.environ.get("CLEARML_CONFIG_FILE") or os.environ.get("TRAINS_CONFIG_FILE"):
        path = Path(os.path.expandvars(named)).expanduser()
        if not path.exists():
            message = f"CLEARML_CONFIG_FILE names {path}, which does not exist."
            raise Misconfigured("bad_clearml_config", message, "Correct the variable, or unset it.")
        return [path]
    candidates = [Path.home() / "clearml.conf", Path.home() / "trains.conf"]
    return [path for path in candidates if path.is_file()]


def _parse_config_file(path: Path) -> Any:
    """Return the contents of a HOCON file, as a mapping whose `get` takes dotted keys."""
    try:
        from pyhocon import ConfigFactory

        text = decode_text(path.read_bytes(), errors="replace")
        return ConfigFactory.parse_string(text.replace("\r\n", "\n"), basedir=str(path.parent)) or {}
    except ImportError as error:
        raise Misconfigured("missing_extra", f"Reading {path} needs pyhocon.", "Run: pip install pyhocon") from error
    except Exception as error:  # noqa: BLE001 - the parser raises many kinds
        # The parser's own message is left out, because it may quote a secret.
        where = f" near line {error.lineno}" if hasattr(error, "lineno") else ""
        message = f"Cannot read {path}{where}."
        raise Misconfigured("bad_clearml_config", message, "Fix it, or run clearml-init.") from None


def _checked_address(text: str) -> str:
    """Return a host's address without its trailing slash. Raise if it is malformed or contains a password."""
    address = text.strip().rstrip("/")
    try:
        parts = urlsplit(address)
        is_usable = parts.scheme in _ADDRESS_SCHEMES and parts.port != 0 and not parts.password
    except ValueError:
        is_usable = False
    if not is_usable:
        message = "A ClearML host is not a plain address such as https://api.example.com."
        hint = "Check CLEARML_API_HOST, CLEARML_FILES_HOST and clearml.conf."
        raise Misconfigured("bad_clearml_config", message, hint)
    return address


def _usual_web_app(api: str) -> str | None:
    """Guess the web app's address from the API's, by the usual ways of deploying ClearML."""
    if "://api." in api:
        return api.replace("://api.", "://app.", 1)
    if urlsplit(api).port == 8008:
        return api.replace(":8008", ":8080", 1)
    return api.removesuffix("/api") if api.endswith("/api") else None


def _usual_file_server(web: str) -> str:
    """Guess the file server's address from the web app's: the subdomain `files`, or else port 8081."""
    parts = urlsplit(web.rstrip("/"))
    if parts.netloc.startswith("app.") and not parts.port:
        host = parts.netloc.replace("app.", "files.", 1)
    else:
        host = re.sub(r":\d+$", "", parts.netloc) + ":8081"
    return parts._replace(netloc=host).geturl()


def _parse_verify(value: str | None) -> bool | str:
    """Turn the setting verify_certificate into the `verify` argument of requests."""
    if value is None or value.strip().lower() in _TRUE_WORDS:
        return True
    if value.strip().lower() in _FALSE_WORDS:
        return False
    bundle = Path(value).expanduser()
    if not bundle.exists():
        hint = "Set verify_certificate to true, false or a CA bundle's path."
        raise Misconfigured("bad_clearml_config", f"There is no CA bundle at {value}.", hint)
    return str(bundle)
