"""Reads the TOML or YAML file that --config names, and writes the mlkit_settings.yaml that is saved with an adapter."""

import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from lora_ops.launch.precedence import ConfigFile
from lora_ops.launch.settings import TrainRequest, TrainSettings
from lora_ops.loading.adapter_files import SETTINGS_FILE
from mlkit_core.errors import BadInput, NotFound, first_line
from mlkit_core.operation import flag_name
from mlkit_core.spelling import flag
from mlkit_core.text import decode_text
from mlkit_core.yaml_text import load_yaml

_HEADER = f"# To repeat this run: mlkit optimize train --config {SETTINGS_FILE} --output NEW_FOLDER"
"""A file that begins with this line was saved by a run."""
_YAML_SUFFIXES = (".yaml", ".yml", ".json")
_SYNTAX_HINT = "Write one setting a line: rank = 16 in TOML, or rank: 16 in YAML."


def write_settings(settings: TrainSettings, folder: Path) -> None:
    """Write every setting of a run into `folder`, in a file that --config can read to repeat the run."""
    body = yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    (folder / SETTINGS_FILE).write_text(f"{_HEADER}\n{body}", encoding="utf-8")


def read_config_file(path: Path) -> ConfigFile:
    """Read the settings in a file. Keys may be spelled with - or _, and a null value leaves its setting unset."""
    if not path.exists():
        hint = f"Check the path given to {flag('--config')}."
        raise NotFound("config_not_found", f"There is no file {path}.", hint)
    content = path.read_bytes()
    try:
        text = decode_text(content)
        is_yaml = path.suffix.lower() in _YAML_SUFFIXES
        mapping = load_yaml(text, _TextLoader) if is_yaml else tomllib.loads(text)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        # A YAML error gives its line number after its first line.
        reason = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise BadInput("invalid_config", f"Cannot read {path}: {reason}.", _SYNTAX_HINT) from None
    if not isinstance(mapping, dict):
        raise BadInput("invalid_config", f"{path} does not hold settings.", _SYNTAX_HINT)

    settings = {str(key).replace("-", "_"): value for key, value in mapping.items() if value is not None}
    _refuse_flag_only_options(settings, path)
    return ConfigFile(settings, saved_by_run=text.startswith(_HEADER))


def _refuse_flag_only_options(settings: dict[str, Any], path: Path) -> None:
    """Raise if a file sets an option that only a flag may give, such as trust_remote_code or resume."""
    allowed_in_files = {*TrainSettings.model_fields, "output", "clearml_queue", "shared_folder"}
    flag_only = TrainRequest.model_fields.keys() - allowed_in_files
    misplaced = settings.keys() & flag_only
    if misplaced:
        name = min(misplaced)
        has_flag = TrainRequest.flag_of(name).for_commands
        hint = f"Pass {flag(flag_name(name))} as a flag." if has_flag else "Remove it."
        raise BadInput("invalid_argument", f"{name} cannot be set in {path}.", hint)


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as text for the request to convert, so that `name: 007` and `tag: no` mean what they say."""

    # Of the types that YAML infers from a scalar's text, only null is kept.
    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Build a mapping, and refuse a repeated key, where PyYAML would silently keep the last value."""
        counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in counts.items():
            if count > 1:
                raise ValueError(f"{key} is set twice")
        return super().construct_mapping(node, deep)
