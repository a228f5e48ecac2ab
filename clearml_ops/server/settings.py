"""Finds the server and the credentials where ClearML's SDK does, without importing it."""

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
_TRUE, _FALSE = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")
SETUP_HINT = "Run clearml-init, or set CLEARML_API_HOST, CLEARML_API_ACCESS_KEY and CLEARML_API_SECRET_KEY."


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    api: str
    web: str | None
    files: str
    file_servers: tuple[str, ...]
    """Those that are sent the token: `files`, and the legacy ones."""
    substitutions: tuple[Mapping[str, Any], ...]
    """The rules of sdk.storage.path_substitution."""
    default_output: str | None
    keys: tuple[str, str] | None = field(repr=False)
    token: str | None = field(repr=False)
    verify: bool | str
    """Whether to check the certificate, or the CA bundle to check it against."""


def require_settings() -> ServerSettings:
    if settings := find_settings():
        return settings
    if is_offline():
        message = f"{OFFLINE_VARIABLE} is set, so only the local store is used."
        raise Misconfigured("clearml_not_configured", message, "Unset it to reach the server.")
    raise Misconfigured("clearml_not_configured", "ClearML is not configured.", SETUP_HINT)


def is_offline() -> bool:
    return os.environ.get(OFFLINE_VARIABLE, "").strip().lower() in _TRUE


def find_settings() -> ServerSettings | None:
    """None if nothing is configured. The environment takes precedence over the file."""
    if is_offline():
        return None
    files = [_parse(path) for path in _config_files()]

    def listed(key: str) -> list[Any]:
        return next((list(value) for config in files if isinstance(value := config.get(key, None), list)), [])

    def setting(variable: str, *keys: str) -> str | None:
        given = (os.environ.get(f"{prefix}_{variable}") for prefix in ("CLEARML", "TRAINS"))
        written = (config.get(key, None) for config in files for key in keys)
        return next((str(value) for value in (*given, *written) if value not in (None, "")), None)

    api, token = setting("API_HOST", "api.api_server", "api.host"), setting("AUTH_TOKEN")
    key = setting("API_ACCESS_KEY", "api.credentials.access_key")
    secret = setting("API_SECRET_KEY", "api.credentials.secret_key")
    if not (api or key or secret or token):
        return None
    if not (token or (key and secret)):
        raise Misconfigured(
            "no_credentials", "ClearML is configured without an access key and a secret key.", SETUP_HINT
        )
    api = _address(api or HOSTED_API)
    web = setting("WEB_HOST", "api.web_server") or _usual_web_app(api)
    file_server = _address(setting("FILES_HOST", "api.files_server") or (_usual_file_server(web) if web else api))
    output = setting("DEFAULT_OUTPUT_URI", "sdk.development.default_output_uri")
    return ServerSettings(
        api=api,
        web=web and web.rstrip("/"),
        files=file_server,
        file_servers=(file_server, *map(_address, listed("sdk.storage.http.legacy_fileservers"))),
        substitutions=tuple(map(dict, listed("sdk.storage.path_substitution"))),
        default_output=None if str(output).lower() in (*_TRUE, *_FALSE) else output,
        keys=(key, secret) if key and secret else None,
        token=token,
        verify=_verification(setting("API_HOST_VERIFY_CERT", "api.verify_certificate")),
    )


def _config_files() -> list[Path]:
    if named := os.environ.get("CLEARML_CONFIG_FILE") or os.environ.get("TRAINS_CONFIG_FILE"):
        path = Path(os.path.expandvars(named)).expanduser()
        if not path.exists():
            message = f"CLEARML_CONFIG_FILE names {path}, which does not exist."
            raise Misconfigured("bad_clearml_config", message, "Correct the variable, or unset it.")
        return [path]
    return [path for name in ("clearml.conf", "trains.conf") if (path := Path.home() / name).is_file()]


def _parse(path: Path) -> Any:
    try:
        from pyhocon import ConfigFactory

        text = decode_text(path.read_bytes(), errors="replace")
        return ConfigFactory.parse_string(text.replace("\r\n", "\n"), basedir=str(path.parent)) or {}
    except ImportError as error:
        raise Misconfigured("missing_extra", f"Reading {path} needs pyhocon.", "Run: pip install pyhocon") from error
    except Exception as error:  # noqa: BLE001 - the parser raises many kinds
        # The parser's own message may quote a secret.
        where = f" near line {error.lineno}" if hasattr(error, "lineno") else ""
        raise Misconfigured(
            "bad_clearml_config", f"Cannot read {path}{where}.", "Fix it, or run clearml-init."
        ) from None


def _address(text: str) -> str:
    address = text.strip().rstrip("/")
    try:
        parts = urlsplit(address)
        usable = (
            parts.scheme in ("http", "https", "s3", "gs", "azure", "file") and parts.port != 0 and not parts.password
        )
    except ValueError:
        usable = False
    if not usable:
        message = "A ClearML host is not a plain address such as https://api.example.com."
        raise Misconfigured(
            "bad_clearml_config", message, "Check CLEARML_API_HOST, CLEARML_FILES_HOST and clearml.conf."
        )
    return address


def _usual_web_app(api: str) -> str | None:
    if "://api." in api:
        return api.replace("://api.", "://app.", 1)
    if urlsplit(api).port == 8008:
        return api.replace(":8008", ":8080", 1)
    return api.removesuffix("/api") if api.endswith("/api") else None


def _usual_file_server(web: str) -> str:
    parts = urlsplit(web.rstrip("/"))
    if parts.netloc.startswith("app.") and not parts.port:
        return parts._replace(netloc=parts.netloc.replace("app.", "files.", 1)).geturl()
    return parts._replace(netloc=re.sub(r":\d+$", "", parts.netloc) + ":8081").geturl()


def _verification(value: str | None) -> bool | str:
    if value is None or value.strip().lower() in _TRUE:
        return True
    if value.strip().lower() in _FALSE:
        return False
    if not Path(value).expanduser().exists():
        hint = "Set verify_certificate to true, false or a CA bundle's path."
        raise Misconfigured("bad_clearml_config", f"There is no CA bundle at {value}.", hint)
    return str(Path(value).expanduser())
