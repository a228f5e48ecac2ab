"""Recognises a data format by its columns, and reads its rows as conversations, preference pairs or plain text."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

from lora_ops.data.messages import Conversation, as_text, one_turn, read_tools, read_turns
from lora_ops.data.pairs import Pair, read_transcript
from lora_ops.data.records import InvalidRow, column_key, list_columns, parsed
from mlkit_core.errors import BadInput

_TURN_COLUMNS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("alpaca", ("instruction",), ("output", "response")),
    ("prompt_completion", ("prompt",), ("completion", "response", "output")),
    ("question_answer", ("question",), ("answer", "response")),
    ("prompt_completion", ("input",), ("output",)),
)
_PREFERENCE_COLUMNS = (("chosen", "rejected"), ("chosenresponse", "rejectedresponse"))
_PREFERENCE_PROMPTS = ("prompt", "instruction", "question", "input", *_TURN_COLUMNS)
_SPELLS_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from)["']\s*:""")
_CONTEXT_COLUMNS = ("input", "context")
_SYSTEM_COLUMNS = ("system", "systemprompt")
_TOOL_COLUMNS = ("tools", "functions")
_LABEL_COLUMNS = ("label", "ktotag")
"""False marks a bad answer, as in KTO's data."""


@dataclass(frozen=True)
class Format:
    name: str
    columns: tuple[str, ...]
    """The keys of the columns that each row needs: its turns, its text, or its prompt and replies."""
    is_named: bool = False
    """Whether a user chose them, so that no other column joins the prompt."""

    def uses(self, key: str, value: Any) -> bool:
        if key in (*self.columns, "id", "") or self.name == "text":
            return key in (*self.columns, "id", "")
        if key in _LABEL_COLUMNS:
            return _as_label(value) is not None
        extras = ("history", *self._context_columns) if len(self.columns) > 1 or self.name == "prompt" else ()
        return key in (*_SYSTEM_COLUMNS, *_TOOL_COLUMNS, *extras)

    def read(self, fields: dict[str, Any]) -> Conversation | Pair | str:
        row = {column_key(name): value for name, value in fields.items()}
        if len(row) < len(fields):
            raise InvalidRow("two columns have the same name, but for case or spacing")
        if missing := [column for column in self.columns if column not in row]:
            raise InvalidRow(f"there is no {missing[0]} column, which the other rows have")
        if self.name == "preference":
            return Pair.of(*(self._completed(self._read_side(row, side), row) for side in self.columns[-2:]))
        if not self.is_named and row.get("chosen") and row.get("rejected"):
            raise InvalidRow("it is a preference pair, which the rows before it are not")
        if self.name == "text":
            return as_text(row["text"], "text")
        if self.name == "prompt":
            return self._completed(self._read_prompt(row), row)
        if len(self.columns) == 1:
            return self._completed(read_turns(row[self.columns[0]], self.columns[0]), row)
        response = row[self.columns[1]]
        response = _unspelled(response, self.columns[1]) if _holds_turns(row[self.columns[0]]) else response
        return self._completed(self._read_prompt(row) + _read_response(response, self.columns[1]), row)

    @property
    def _context_columns(self) -> list[str]:
        return [] if self.is_named else [column for column in _CONTEXT_COLUMNS if column not in self.columns]

    def _completed(self, turns: Conversation, row: dict[str, Any]) -> Conversation:
        """With what the row's other columns say."""
        system = _first_text(row, _SYSTEM_COLUMNS)
        if system and not any(message["role"] == "system" for message in turns.messages):
            turns = one_turn("system", system) + turns
        if labels := [key for key in _LABEL_COLUMNS if key not in self.columns and _as_label(row.get(key)) is False]:
            turns = replace(turns.as_context(), flags=frozenset(labels))
        tools = read_tools(next(filter(None, map(row.get, _TOOL_COLUMNS)), None))
        return replace(turns, tools=tools) if tools else turns

    def _read_prompt(self, row: dict[str, Any]) -> Conversation:
        column = self.columns[0]
        if _holds_turns(row[column]):
            prompt = read_turns(row[column], column)
        else:
            parts = [as_text(row.get(each), each) for each in (column, *self._context_columns)]
            if not (text := "\n\n".join(part for part in parts if part.strip())):
                raise InvalidRow(f"{column} is empty")
            prompt = (read_transcript(text) if self.name == "preference" else None) or one_turn("user", text)
        return _read_history(row.get("history")) + prompt.as_context()

    def _read_side(self, row: dict[str, Any], column: str) -> Conversation:
        """The chosen or the rejected chat, whether its column holds all of it or only the reply."""
        value = _unspelled(row[column], column)
        side = (read_transcript(value) if isinstance(value, str) else None) or _read_response(value, column)
        if side.messages and side.messages[0]["role"] in ("system", "user"):
            return side
        if len(self.columns) == 2:
            raise InvalidRow(f"{column} holds only a reply, and no column holds its prompt (see --prompt-column)")
        prompt = self._read_prompt(row)
        if self.columns[0] in _TURN_COLUMNS and prompt.messages and prompt.messages[-1]["role"] == "assistant":
            raise InvalidRow(f"{self.columns[0]} ends with a reply, so {column} has no prompt to answer")
        return prompt + side


@dataclass(frozen=True)
class FormatFinder:
    prompt_column: str | None = None
    response_column: str | None = None
    trained_columns: tuple[str | None, str | None] = (None, None)
    prompts_suffice: bool = False

    @property
    def names_columns(self) -> bool:
        return bool(self.prompt_column or self.response_column)

    def recognises(self, columns: Iterable[str]) -> bool:
        return bool(self._candidates({column_key(name) for name in columns}))

    def find(self, where: str, fields: dict[str, Any]) -> Format:
        formats = self._candidates({column_key(name) for name in fields})
        if not formats:
            raise self.unknown(where, fields)
        if len(formats) > 1:
            choices = " or ".join("/".join(each.columns) for each in formats)
            raise BadInput(
                "ambiguous_columns",
                f"{where}: the data could be in {choices}. Columns found: {list_columns(fields)}.",
                "Choose with --prompt-column and --response-column, or remove the columns not to be used.",
            )
        return formats[0]

    def unknown(self, where: str, columns: Iterable[str]) -> BadInput:
        named = " and ".join(filter(None, (self.prompt_column, self.response_column)))
        problem = f"no prompt and response were found with {named}" if named else "the format is not recognised"
        return BadInput(
            "unknown_format",
            f"{where}: {problem}. Columns found: {list_columns(columns)}.",
            "Name two of them with --prompt-column and --response-column, or use messages, conversations, "
            "instruction/output, prompt/completion, question/answer, chosen/rejected or text.",
        )

    def _candidates(self, keys: Collection[str]) -> list[Format]:
        found = self._with_replies(keys)
        if not self.prompts_suffice or self.response_column or any(each.name != "text" for each in found):
            return found
        usual = (self.trained_columns[0] or "prompt", *(name for _, prompts, _ in _PAIRS for name in prompts))
        names = map(column_key, [self.prompt_column] if self.prompt_column else usual)
        trained = column_key(self.trained_columns[0] or "")
        is_named = bool(self.prompt_column or (self.trained_columns[1] and not trained))
        return [Format("prompt", (name,), is_named or name == trained) for name in names if name in keys][:1] or found

    def _with_replies(self, keys: Collection[str]) -> list[Format]:
        sides = next((pair for pair in _PREFERENCE_COLUMNS if set(pair) <= set(keys)), None)
        if sides and not self.response_column:
            names = [column_key(self.prompt_column)] if self.prompt_column else _PREFERENCE_PROMPTS
            prompt = [name for name in (*names, column_key(self.trained_columns[0] or "?")) if name in keys][:1]
            return [Format("preference", (*prompt, *sides))] if prompt or not self.prompt_column else []
        if self.names_columns:
            prompts = [column_key(self.prompt_column)] if self.prompt_column else [n for p in _PAIRS for n in p[1]]
            replies = [column_key(self.response_column)] if self.response_column else [n for p in _PAIRS for n in p[2]]
            return _pairs("columns", sorted(set(prompts)), sorted(set(replies)), keys)
        if any(self.trained_columns) and (trained := FormatFinder(*self.trained_columns)._candidates(keys)):
            return trained
        # Datasets often carry a prompt or a rendered text beside their turns, and the richer form wins.
        turns = [
            Format("messages" if key == "messages" else "sharegpt", (key,)) for key in _TURN_COLUMNS if key in keys
        ]
        *named_pairs, input_output = (_pairs(name, prompts, replies, keys) for name, prompts, replies in _PAIRS)
        text = [Format("text", ("text",))] if "text" in keys else []
        return turns or [each for pairs in named_pairs for each in pairs] or input_output or text


def _pairs(name: str, prompts: Iterable[str], responses: Collection[str], keys: Collection[str]) -> list[Format]:
    return [
        Format(name, (p, r), name == "columns")
        for p in prompts
        for r in responses
        if p != r and p in keys and r in keys
    ]


def _holds_turns(value: Any) -> bool:
    """As a list, or spelled out as in a spreadsheet's cell."""
    return isinstance(value, list) or (isinstance(value, str) and bool(_SPELLS_TURNS.match(value)))


def _unspelled(value: Any, column: str) -> Any:
    return parsed(value, column) if _holds_turns(value) else value


def _read_response(value: Any, column: str) -> Conversation:
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        value = [value]
    return read_turns(value, column) if isinstance(value, list) else one_turn("assistant", as_text(value, column))


def _as_label(value: Any) -> bool | None:
    """Only true and false count, since 0 and 1 could as well be classes."""
    return {"true": True, "false": False}.get(value.strip().lower() if isinstance(value, str) else repr(value).lower())


def _first_text(row: dict[str, Any], columns: Iterable[str]) -> str:
    return next((text for column in columns if (text := as_text(row.get(column), column)).strip()), "")


def _read_history(value: Any) -> Conversation:
    pairs = parsed(value, "history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise InvalidRow("history is not a list of [prompt, response] pairs")
    turns = [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return read_turns(turns, "history")
