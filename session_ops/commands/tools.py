"""Reads `--tools`."""

import json
from typing import Any

from lora_ops.data.messages import read_tools
from lora_ops.data.records import InvalidRow
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput, NotFound
from mlkit_core.text import decode_text

_HINT = 'Give a JSON list of functions: [{"name": …, "description": …, "parameters": {…}}].'


def load_tools(given: str) -> list[Any]:
    """From JSON itself or from its file: a list of tools, one tool, or an object with `tools`, as a training row is."""
    is_inline = given.lstrip().startswith(("[", "{"))
    if not is_inline and not permitted(given).is_file():
        raise NotFound("tools_not_found", f"There is no file {given}.", "Check the path given to --tools.")
    try:
        content = json.loads(given if is_inline else decode_text(permitted(given).read_bytes()))
        tools = read_tools(content.get("tools", [content]) if isinstance(content, dict) else content) or []
        if not tools or not all(
            isinstance(each.get("function"), dict) and each["function"].get("name") for each in tools
        ):
            raise InvalidRow("each tool needs a function with a name")
    except (ValueError, InvalidRow, RecursionError) as error:
        raise BadInput("bad_tools", f"Cannot read {'the tools' if is_inline else given}: {error}.", _HINT) from error
    return tools
