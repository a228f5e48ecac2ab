"""Describes the operations as MCP tools, with the schemas of their arguments and results."""

from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from mlkit_core.operation import Operation
from mlkit_core.spelling import fill_placeholders, spelled_for_tools

from .catalog import BACKGROUND, TOOLS, arguments_of, tool_names_for, tools_named_in

_CUT_FIELD = {
    "type": "string",
    "description": "If the reply was cut to fit: what is missing.",
}
_BACKGROUND_FIELD = {"type": "boolean", "description": "Return only a call_id, at once, for wait_for_call."}
_CALL_ID_FIELD = {"type": "string", "description": "With background, the only key."}
_MAIN_ARGUMENTS = ("model", "base_model_architecture", "lora_rank", "adapter", "data", "output")
"""These come first in a schema, unless the operation names its own main arguments."""
_EXAMPLE_TASK_ID = "local-3f9c2a71"
# An argument with one of these names gets this example, in every tool.
_EXAMPLES: dict[str, Any] = {
    "adapter": _EXAMPLE_TASK_ID,
    "add_tag": ["candidate"],
    "artifact": "adapter_config.json",
    "baseline": _EXAMPLE_TASK_ID,
    "call_id": "call-8d1f0c2e5b7a4c39a6e1f0d27c94b3e8",
    "chat_template": "chat.jinja",
    "check": ["bleu>=50"],
    "clearml_queue": "gpu",
    "compare_with": _EXAMPLE_TASK_ID,
    "conditions": ["eval_loss<0.9"],
    "cursor": "MjA6YjFl",
    "data": "chats.jsonl",
    "device": "cuda:0",
    "encoding": "cp1251",
    "eval_data": "validation.jsonl",
    "experiment_pattern": "alpaca",
    "framework": "PyTorch",
    "gpu": "H100",
    "image": ["photo.jpg"],
    "memory_limit": "24GiB",
    "metrics": ["loss/val"],
    "model": "Qwen/Qwen3-8B",
    "model_id": "47d9fe1a",
    "name": "support-bot",
    "output": "my-adapter",
    "pattern": "lora",
    "plan": "plan-7483a1f6ecb4",
    "project": "LLM/finetune",
    "project_name": "LLM/finetune",
    "prompt": "How do I reset my password?",
    "prompt_column": "Issue",
    "query": "alpaca",
    "remove_tag": ["candidate"],
    "request_id": "6f1c9a",
    "response_column": "Fix",
    "revision": "main",
    "session_id": "8d1f0c2e",
    "set": ["lr=1e-3"],
    "shared_folder": ["/mnt/models"],
    "since": "7d",
    "sort": "eval_loss",
    "stop": ["\n\n"],
    "system": "Answer briefly.",
    "tag": ["candidate"],
    "tags": ["candidate"],
    "targets": ["q_proj", "v_proj"],
    "task_id": _EXAMPLE_TASK_ID,
    "task_ids": [_EXAMPLE_TASK_ID, "4bed24f3"],
    "teacher": "Qwen/Qwen3-32B",
    "tool_result": ["21 degrees"],
    "tools": "tools.json",
    "train_tokens": ["<|im_end|>"],
    "until": "2026-01-31",
    "user": "ci",
    "where": ["eval_loss<0.9"],
}


@cache
def describe(tool: str) -> dict[str, Any]:
    """Return a tool's entry in the listing of a server that offers every toolset, as it goes over the wire."""
    operation = TOOLS[tool]
    with spelled_for_tools(tool_names_for(tool)):
        input_schema = _input_schema(operation)
        output_schema = _compact(_simplified(operation.result.model_json_schema(mode="serialization")))
    output_schema["properties"]["cut"] = _CUT_FIELD
    if operation.may_be_long:
        output_schema["properties"]["call_id"] = _CALL_ID_FIELD
    return {
        "name": tool,
        "title": tool.replace("_", " ").capitalize().replace("lora", "LoRA"),
        "description": _description(tool, offered=TOOLS),
        "inputSchema": input_schema,
        "outputSchema": output_schema,
        "annotations": {
            "readOnlyHint": operation.safety.read_only,
            "destructiveHint": operation.safety.destructive,
            "idempotentHint": operation.safety.idempotent,
            "openWorldHint": operation.safety.open_world,
        },
    }


def describe_as_offered(tool: str, offered: Collection[str], toolsets: Collection[str]) -> dict[str, Any]:
    """Return a tool's entry without the arguments of other toolsets, or the asides about tools that are not offered."""
    entry = describe(tool)
    arguments = arguments_of(TOOLS[tool], toolsets)
    properties = {name: field for name, field in entry["inputSchema"]["properties"].items() if name in arguments}
    input_schema = entry["inputSchema"] | {"properties": properties}
    return entry | {"description": _description(tool, offered), "inputSchema": input_schema}


def _description(tool: str, offered: Collection[str]) -> str:
    """Return an operation's guidance, without each aside in square brackets that names a tool which is not offered."""
    with spelled_for_tools(tool_names_for(tool)):
        guidance = fill_placeholders(TOOLS[tool].guidance)
    description, *pieces = guidance.split("[")
    for piece in pieces:
        aside, _, following = piece.partition("]")
        if tools_named_in(aside).issubset(offered):
            description += aside
        description += following
    return description


def _input_schema(operation: Operation[Any, Any]) -> dict[str, Any]:
    """Return the schema of a tool's arguments. The required ones come first, and then the main ones."""
    schema = _simplified(operation.request.model_json_schema())
    schema["properties"][BACKGROUND] = dict(_BACKGROUND_FIELD)
    required = {*schema.get("required", ()), *operation.tool_requires}
    main_arguments = operation.main_arguments or _MAIN_ARGUMENTS

    def position(name: str) -> tuple[bool, int]:
        is_optional = name not in required
        place_among_main = main_arguments.index(name) if name in main_arguments else len(main_arguments)
        return is_optional, place_among_main

    names = sorted(arguments_of(operation), key=position)
    return {
        "type": "object",
        "properties": {name: _argument_schema(operation, name, schema["properties"][name]) for name in names},
        "required": [name for name in names if name in required],
        "additionalProperties": False,
    }


def _argument_schema(operation: Operation[Any, Any], name: str, field: dict[str, Any]) -> dict[str, Any]:
    """Return the schema of one argument, with a single type, the tool's own default and an example."""
    # The first type is enough: an agent leaves an argument out rather than sending null, and gives a size as text.
    while "anyOf" in field:
        first_type = field.pop("anyOf")[0]
        field = first_type | field
    field["default"] = operation.tool_defaults.get(name, field.get("default"))
    has_choices = "enum" in field.get("items", field)
    if name in _EXAMPLES and not has_choices:
        field.setdefault("examples", [_EXAMPLES[name]])
    return _without_obvious_keywords(field)


def _without_obvious_keywords(field: dict[str, Any]) -> dict[str, Any]:
    """Leave out what goes without saying, since an agent pays for every byte. The request still checks all of it."""
    kept = {keyword: value for keyword, value in field.items() if not _is_obvious(keyword, value)}
    if "items" in kept:
        kept["items"] = _without_obvious_keywords(kept["items"])
    return kept


def _is_obvious(keyword: str, value: Any) -> bool:
    if value is None:
        return True
    match keyword:
        case "default":
            return value is False or value == []
        case "minLength":
            return bool(value == 1)
        case "maxLength":
            return True
        case "maximum" | "exclusiveMaximum":
            return bool(value >= 1e6)
    return False


def _simplified(schema: Any, definitions: Mapping[str, Any] | None = None) -> Any:
    """Return a JSON schema with its references written out and the placeholders in its descriptions filled in.

    Some clients do not follow references. Titles are dropped because they repeat the names, and `gt` because it is
    pydantic's own keyword.
    """
    if isinstance(schema, list):
        return [_simplified(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if definitions is None:
        definitions = schema.get("$defs", {})
    if "$ref" in schema:
        definition = definitions[schema["$ref"].removeprefix("#/$defs/")]
        return _simplified(definition | _without(schema, "$ref"), definitions)

    kept = _without(schema, "$defs", "title", "gt")
    simple = {key: _simplified(value, definitions) for key, value in kept.items()}
    if isinstance(simple.get("description"), str):
        simple["description"] = fill_placeholders(" ".join(simple["description"].split()))
        if simple.keys() == {"description"}:  # The field takes any value, and strict clients want that spelled out.
            simple["anyOf"] = [{"type": kind} for kind in ("object", "array", "string", "number", "boolean", "null")]
    return simple


def _compact(schema: dict[str, Any], depth: int = 0) -> dict[str, Any]:
    """Return a result's schema with the name and the type of every key, and the descriptions of its own keys.

    The keys of nested objects repeat from tool to tool, and are described in the man pages.
    """
    kept = _without(schema, "default", "required", "format")
    if depth != 1:
        kept.pop("description", None)
    if "properties" in kept:
        kept["properties"] = {name: _compact(field, depth + 1) for name, field in kept["properties"].items()}
    for keyword in ("items", "additionalProperties"):
        if isinstance(kept.get(keyword), dict):
            kept[keyword] = _compact(kept[keyword], depth + 1)
    if "anyOf" in kept:
        kept["anyOf"] = [_compact(option, depth + 1) for option in kept["anyOf"]]
    return kept


def _without(schema: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key not in keys}
