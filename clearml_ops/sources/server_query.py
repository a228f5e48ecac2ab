"""Translates a `Query` into the filters and the sort order of a request to a ClearML server.

The server silently ignores a filter that it cannot read, so only well-formed ones may be built here.
"""

import math
import re
import sys
from datetime import UTC, datetime

from clearml_ops.domain.conditions import MetricSelector
from clearml_ops.sources.interface import Query
from clearml_ops.sources.server_documents import Document, metric_field
from clearml_ops.sources.server_values import padded_name

_SORT_FIELDS = {"created": "created", "updated": "last_update", "name": "name"}
_ARCHIVED_FILTERS = {"exclude": {"exclude": ["archived"]}, "include": {}, "only": {"include": ["archived"]}}
_FRAMEWORKS = ("PyTorch", "TensorFlow", "Keras", "ONNX", "ScikitLearn", "XGBoost", "LightGBM", "CatBoost", "TensorRT")


def task_filters(query: Query) -> Document:
    """Return the filters for tasks. Hidden tasks are left out, except for pipelines."""
    pipeline_or_visible = {"include": ["pipeline"], "exclude": ["hidden"]}
    return _filters(query, any_system_tag=pipeline_or_visible) | {"search_hidden": True}


def dataset_filters(query: Query) -> Document:
    """Return the filters for datasets, which the server stores as hidden tasks."""
    filters = _filters(query, any_system_tag={"include": ["dataset"]})
    return filters | {"type": ["data_processing"], "search_hidden": True}


def model_filters(query: Query) -> Document:
    """Return the filters for models, whatever their system tags."""
    return _filters(query, any_system_tag={})


def sort_order(query: Query) -> list[str]:
    """Return the request's `order_by`."""
    field = metric_field(query.sort) if isinstance(query.sort, MetricSelector) else _SORT_FIELDS[query.sort]
    return [f"-{field}" if query.descending else field]


def _filters(query: Query, any_system_tag: Document) -> Document:
    """Return the query's filters. A match must also meet at least one of the rules in `any_system_tag`."""
    allowed_values = {
        "project": query.project_ids,
        "user": query.user_ids,
        "status": query.statuses,
        "type": query.types,
    }
    filters: Document = {field: list(allowed) for field, allowed in allowed_values.items() if allowed}
    if query.task_id:
        filters["task"] = [query.task_id]
    if query.framework:
        filters["framework"] = _framework_spellings(query.framework)
    if query.name:
        filters["name"] = f"(?i){re.escape(query.name)}"
    if query.exact_name:
        filters["name"] = f"^({re.escape(query.exact_name)}|{re.escape(padded_name(query.exact_name))})$"
    if query.text:
        filters["_any_"] = {"pattern": re.escape(query.text), "fields": ["name", "comment", "tags", "id"]}
    if query.since or query.until:
        filters["created"] = [_utc_text(query.since), _utc_text(query.until)]

    # A field's entry under "filters" replaces its plain filter, so every rule on system tags is in this one entry.
    filters["filters"] = {"system_tags": {"all": _ARCHIVED_FILTERS[query.archived], "any": any_system_tag}}
    if query.tags:
        filters["filters"]["tags"] = {"all": {"include": list(query.tags)}}

    for selector in query.selectors:
        filters[metric_field(selector)] = _allowed_range(query, selector)
    return filters


def _framework_spellings(framework: str) -> list[str]:
    """Return the name as it was typed and as ClearML spells it, because the server matches it exactly."""
    known_spellings = {name for name in _FRAMEWORKS if name.lower() == framework.lower()}
    return sorted({framework, *known_spellings})


def _utc_text(moment: datetime | None) -> str | None:
    return moment.astimezone(UTC).replace(tzinfo=None).isoformat() if moment else None


def _allowed_range(query: Query, selector: MetricSelector) -> list[float]:
    """Return the inclusive bounds within which a metric meets all of the query's conditions on it.

    The lower bound is always given, because tasks without the metric would otherwise match.
    """
    low = -sys.float_info.max
    high = sys.float_info.max
    for condition in query.conditions:
        bound = condition.number
        if bound is None or metric_field(condition.figure) != metric_field(selector):
            continue
        if condition.comparison in (">=", "=="):
            low = max(low, bound)
        if condition.comparison in ("<=", "=="):
            high = min(high, bound)
        if condition.comparison == ">":
            low = max(low, math.nextafter(bound, math.inf))
        if condition.comparison == "<":
            high = min(high, math.nextafter(bound, -math.inf))
    return [low, high]
