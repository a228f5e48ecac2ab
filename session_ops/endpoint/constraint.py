"""Constrains a reply to a JSON schema, with llguidance. A model may still reason freely before it answers."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from mlkit_core.errors import Failed
from session_ops.endpoint.errors import BadParameter

_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""The JSON is written on one line, since a small model that is free to add white space may never stop doing so."""
_DEFINING_KEYWORDS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"}


def matcher_for(schema: dict[str, Any], vocabulary: LLTokenizer) -> LLMatcher:
    """Compile a schema, and refuse one that cannot be enforced in full."""
    if schema and not schema.keys() & _DEFINING_KEYWORDS:
        message = "The schema in response_format has no type, so it would allow any JSON."
        raise BadParameter("response_format", message, 'Write it as {"type": "object", "properties": {...}}.')
    grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar, vocabulary)
    if problems:
        message = f"The schema in response_format cannot be enforced: {problems[0].splitlines()[0].rstrip('.')}."
        raise BadParameter("response_format", message, "Change that part of the schema.")
    return LLMatcher(vocabulary, grammar, log_level=0)


class JsonConstraint:
    """Implements the generator's `Constraint` for one reply."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        """Take a matcher that has read nothing yet."""
        self._matcher = matcher.deep_copy()
        self._vocabulary = vocabulary
        self._phase: Literal["start", "reasoning", "json"] = "start"
        self._opening_id: int | None = None
        self._closing = b""
        self._end_of_reasoning = b""
        self._tokens_read = 0

    def allow_reasoning(self, opening: str, closing: str, is_open: bool) -> None:
        """Let the reply reason between these tags first. `is_open` says that the prompt has written the opening."""
        opening_ids = self._vocabulary.tokenize_str(opening, parse_special=True)
        self._opening_id = opening_ids[0] if len(opening_ids) == 1 else None
        self._closing = closing.encode()
        if is_open:
            self._phase = "reasoning"

    def allowed_after(self, reply: Sequence[int]) -> NDArray[np.bool_]:
        for token_id in reply[self._tokens_read :]:
            self._read(token_id)
        self._tokens_read = len(reply)

        if self._phase == "reasoning":
            allowed = np.ones(self._vocabulary.vocab_size, np.bool_)
            allowed[self._vocabulary.eos_tokens] = False
            return allowed
        # After an error, the matcher allows only a stop token.
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        if self._phase == "start" and self._opening_id is not None:
            allowed[self._opening_id] = True
        return allowed

    def require_no_error(self) -> None:
        """Raise if the matcher gave up, as it does on a schema that is too complex. The reply then ended early."""
        if self._matcher.is_error():
            reason = self._matcher.get_error().splitlines()[0].rstrip(".")
            message = f"The schema in response_format could not be enforced to the reply's end: {reason}."
            raise Failed("schema_failed", message, "Use a simpler schema.")

    def _read(self, token_id: int) -> None:
        if self._phase == "start" and token_id == self._opening_id:
            self._phase = "reasoning"
        elif self._phase == "reasoning":
            text = self._end_of_reasoning + self._vocabulary.decode_bytes([token_id])
            self._end_of_reasoning = text[-len(self._closing) :]
            if self._closing in text:
                self._phase = "json"
        else:
            self._phase = "json"
            self._matcher.consume_token(token_id)
