"""Click parameters from a request's fields. Values stay text: the request's model is the only validator."""

from collections.abc import Iterator
from typing import Any

import click
from pydantic.fields import FieldInfo

from mlkit_core.operation import Flag, Operation, flag_name

_METAVARS = {"integer": "N", "number": "X"}


def parameters_of(operation: Operation[Any, Any]) -> Iterator[click.Parameter]:
    schemas = operation.request.model_json_schema()["properties"]
    for name, field in operation.request.model_fields.items():
        # An optional field's schema is "this or null".
        schema = schemas[name].get("anyOf", [schemas[name]])[0]
        if name in operation.positional:
            yield click.Argument([name], required=field.is_required())
        else:
            yield _option(name, field, schema)
    yield click.Option(["--json", "as_json"], is_flag=True, help="Print the result, or the error, as JSON.")
    yield click.Option(["--quiet", "-q"], is_flag=True, help="Print no progress or warnings.")
    yield click.Option(["--debug"], is_flag=True, expose_value=False, help="Print a traceback with an error.")


def _option(name: str, field: FieldInfo, schema: dict[str, Any]) -> click.Option:
    look = next((item for item in field.metadata if isinstance(item, Flag)), Flag())
    flag, help_text = flag_name(name), _help_text(field)
    if schema.get("type") == "boolean":
        return click.Option([f"{flag}/--no-{flag[2:]}" if look.negatable else flag], is_flag=True, help=help_text)
    if "enum" in schema:
        return click.Option([flag], type=click.Choice(schema["enum"]), help=help_text)
    metavar = look.metavar or _METAVARS.get(schema.get("type", ""), "TEXT")
    kind = click.Path(readable=False) if "FILE" in metavar or "DIR" in metavar else click.STRING  # for completion
    return click.Option([flag], type=kind, metavar=metavar, multiple=schema.get("type") == "array", help=help_text)


def _help_text(field: FieldInfo) -> str:
    default = field.get_default()
    if field.is_required():
        return f"{field.description}  [required]"
    if default is None or default is False or field.default_factory:
        return field.description or ""
    return f"{field.description}  [default: {','.join(default) if isinstance(default, list) else default}]"
