"""Recognises a row's format by the names of its columns.

A *key* is a column's name as `column_key` spells it, so `chosen_response` has the key "chosenresponse".
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from lora_ops.data.formats import MESSAGE_COLUMNS, Format
from lora_ops.data.records import column_key, list_names
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag


class _TwoColumnFormat(NamedTuple):
    """A format of this kind has one column for the prompt and one for the response, each under one of several keys."""

    name: str
    prompt_keys: tuple[str, ...]
    response_keys: tuple[str, ...]

    def matches(self, keys: Collection[str]) -> list[Format]:
        """Return a Format for each way to pick a prompt and a response from `keys`."""
        return [
            Format(self.name, (prompt, response), has_named_columns=self.name == "columns")
            for prompt, response in product(self.prompt_keys, self.response_keys)
            if prompt != response and prompt in keys and response in keys
        ]


_ALPACA = _TwoColumnFormat("alpaca", ("instruction",), ("output", "response"))
_PROMPT_COMPLETION = _TwoColumnFormat("prompt_completion", ("prompt",), ("completion", "response", "output"))
_QUESTION_ANSWER = _TwoColumnFormat("question_answer", ("question",), ("answer", "response"))
_INPUT_OUTPUT = _TwoColumnFormat("prompt_completion", ("input",), ("output",))
_QUERY_RESPONSE = _TwoColumnFormat("question_answer", ("query",), ("response",))

_USUAL_PROMPT_KEYS = ("input", "instruction", "prompt", "question")
_USUAL_RESPONSE_KEYS = ("answer", "completion", "output", "response")
"""If the user names only one of the two columns, the other is looked for under these keys."""
_LONE_PROMPT_KEYS = ("instruction", "prompt", "question", "input")
"""In a row without a reply, the first of these that is present holds the prompt."""
ANSWER_KEYS = ("answer", "solution", "groundtruth")
"""In a row without a reply, the first of these that has a value holds the right answer."""
_PREFERENCE_PROMPT_KEYS = ("prompt", "instruction", "question", "input", *MESSAGE_COLUMNS, "query")
"""In a preference pair, the first of these that is present holds the prompt."""
_CHOSEN_AND_REJECTED_KEYS = (
    ("chosen", "rejected"),
    ("chosenresponse", "rejectedresponse"),
    ("chosenmessages", "rejectedmessages"),
)


@dataclass(frozen=True)
class FormatFinder:
    """Chooses the format of a row from its columns, and from the columns that the user named."""

    prompt_column: str | None = None
    response_column: str | None = None
    trained_columns: tuple[str | None, str | None] = (None, None)
    """The adapter was trained on this prompt column and response column. They count only if none are named now."""
    prompts_suffice: bool = False
    """This is True if a row needs no reply, as for `predict`."""
    reads_rejected: bool = True
    """This is False when the objective is sft, which leaves a rejected reply beside an ordinary chat unused."""
    is_for_sampling: bool = False
    """This is True if the model will be trained on its own replies to the prompts, and not on the data's."""
    needs_answers: bool = False
    """This is True if generated replies will be compared with the data's."""

    @property
    def names_columns(self) -> bool:
        """Return whether the user named a prompt column or a response column."""
        return bool(self.prompt_column or self.response_column)

    @property
    def named_keys(self) -> set[str]:
        """Return the keys of the columns that the user named, now or when the adapter was trained."""
        return {column_key(name) for name in (self.prompt_column, self.response_column, *self.trained_columns) if name}

    def recognises(self, columns: Iterable[str]) -> bool:
        """Return whether the columns make up at least one known format."""
        return bool(self._candidates(_keys_of(columns)))

    def find(self, full_place: str, fields: dict[str, Any]) -> Format:
        """Return the one format that a row's columns make up. Raise BadInput if there is none, or more than one."""
        formats = self._candidates(_keys_of(fields))
        if not formats:
            raise self.unknown_format_error(full_place, fields)
        if len(formats) > 1:
            choices = " or ".join("/".join(candidate.columns) for candidate in formats)
            raise BadInput(
                "ambiguous_columns",
                f"{full_place}: the data could be in {choices}. Columns found: {list_names(fields)}.",
                f"Choose with {flag('--prompt-column')} and {flag('--response-column')}, "
                "or remove the columns not to be used.",
            )
        return self._with_reads_rejected(formats[0])

    def fuller_format(self, usual: Format, fields: dict[str, Any]) -> Format:
        """Return the format that reads more of this row than the file's usual one does, or else the usual one.

        A file's first row may lack a column, such as Alpaca's `instruction`. The rows that have it must keep it.
        """
        filled_keys = _filled_keys(fields)
        if filled_keys <= set(usual.columns):
            return usual
        formats = self._candidates(filled_keys | set(usual.columns))
        if len(formats) != 1:
            return usual
        fuller = formats[0]
        lacks_a_column = not _keys_of(fields).issuperset(fuller.columns)
        changes_objective = fuller.name == "preference" and usual.name != "preference"
        if lacks_a_column or changes_objective:
            return usual
        return self._with_reads_rejected(fuller)

    def sft_alternative(self, row_format: Format, fields: dict[str, Any]) -> Format | None:
        """Return the format in which a preference row could also be trained with SFT, if there is one."""
        if row_format.name != "preference":
            return None
        prompt_keys = row_format.columns[:-2]
        chosen_and_rejected = set(row_format.columns[-2:])
        formats = FormatFinder()._trainable_formats(_filled_keys(fields) - chosen_and_rejected)
        if not formats or formats[0].name == "text" or formats[0].columns == prompt_keys:
            return None
        return formats[0]

    def unknown_format_error(self, full_place: str, columns: Iterable[str]) -> BadInput:
        """Return the error for columns that make up no known format."""
        columns = list(columns)
        named = [name for name in (self.prompt_column, self.response_column) if name]
        problem = "the format is not recognised"
        if absent := [name for name in named if name not in columns]:
            problem = f"there is no column {' or '.join(absent)}"
        elif named:
            problem = f"no prompt and response were found with {' and '.join(named)}"
        hint = (
            f"Name two of them with {flag('--prompt-column')} and {flag('--response-column')}, or use messages, "
            "conversations, instruction/output, prompt/completion, question/answer, chosen/rejected or text."
        )
        if self.is_for_sampling:
            hint = f"Name the prompt's column with {flag('--prompt-column')}, or call it prompt or messages."
        elif not named and self._prompt_only_formats(_keys_of(columns)):
            hint += f" Prompts alone suit {flag('--objective', 'grpo')} and distill, and eval's {flag('--metric')}."
        return BadInput("unknown_format", f"{full_place}: {problem}. Columns found: {list_names(columns)}.", hint)

    def _with_reads_rejected(self, row_format: Format) -> Format:
        """Return the format, told whether a rejected reply beside the chat makes a row a preference pair."""
        _, trained_response = self.trained_columns
        is_chat_with_replies = row_format.name not in ("text", "prompt", "preference")
        has_named_reply = row_format.has_named_columns and bool(self.response_column or trained_response)
        return replace(row_format, reads_rejected=self.reads_rejected and is_chat_with_replies and not has_named_reply)

    def _candidates(self, keys: Collection[str]) -> list[Format]:
        """Return the formats that fit these keys best. More than one means that the columns are ambiguous."""
        formats = self._trainable_formats(keys)
        if not self.prompts_suffice or self.response_column:
            return formats
        has_replies = any(candidate.name != "text" for candidate in formats)
        if has_replies and not self._prefers_lone_prompt(formats, keys):
            return formats
        return self._prompt_only_formats(keys) or formats

    def _prefers_lone_prompt(self, formats: list[Format], keys: Collection[str]) -> bool:
        """Return whether to read only the prompt of a row that could also be read with a reply."""
        if not self.is_for_sampling or formats[0].name == "preference":
            return False
        # TRL reads the column `prompt`, and data for it often keeps the columns that the prompt was made from.
        would_ignore_prompt = "prompt" in keys and not self.prompt_column and formats[0].columns[0] != "prompt"
        if self.needs_answers:
            return would_ignore_prompt and any(key in keys for key in ANSWER_KEYS)
        has_reply_column = len(formats[0].columns) == 2
        return would_ignore_prompt or has_reply_column

    def _prompt_only_formats(self, keys: Collection[str]) -> list[Format]:
        """Return the format of a row that has a prompt and no reply, or an empty list."""
        trained_prompt, trained_response = self.trained_columns
        trained_key = column_key(trained_prompt or "")
        if self.prompt_column:
            prompt_keys = [column_key(self.prompt_column)]
        else:
            prompt_keys = [column_key(trained_prompt or "prompt"), *_LONE_PROMPT_KEYS]
        only_response_was_named = bool(trained_response) and not trained_key
        for key in prompt_keys:
            if key in keys:
                is_named = bool(self.prompt_column) or key == trained_key or only_response_was_named
                return [Format("prompt", (key,), has_named_columns=is_named)]
        return []

    def _trainable_formats(self, keys: Collection[str]) -> list[Format]:
        """Return the best formats among those that give something to learn, which a prompt alone does not."""
        if not self.response_column:
            for chosen, rejected in _CHOSEN_AND_REJECTED_KEYS:
                if chosen in keys and rejected in keys:
                    return self._preference_formats(keys, chosen, rejected)
        if self.names_columns:
            return self._named_formats(keys)
        if any(self.trained_columns):
            as_trained = FormatFinder(*self.trained_columns)._candidates(keys)
            if as_trained:
                return as_trained
        return _standard_formats(keys)

    def _preference_formats(self, keys: Collection[str], chosen: str, rejected: str) -> list[Format]:
        """Return the format of a preference pair, or an empty list if the named prompt column is missing."""
        prompt_keys = [column_key(self.prompt_column)] if self.prompt_column else list(_PREFERENCE_PROMPT_KEYS)
        trained_prompt, _ = self.trained_columns
        if trained_prompt:
            prompt_keys.append(column_key(trained_prompt))
        for key in prompt_keys:
            if key in keys:
                return [Format("preference", (key, chosen, rejected))]
        if self.prompt_column:
            return []
        return [Format("preference", (chosen, rejected))]

    def _named_formats(self, keys: Collection[str]) -> list[Format]:
        prompt_keys = (column_key(self.prompt_column),) if self.prompt_column else _USUAL_PROMPT_KEYS
        response_keys = (column_key(self.response_column),) if self.response_column else _USUAL_RESPONSE_KEYS
        return _TwoColumnFormat("columns", prompt_keys, response_keys).matches(keys)


def _standard_formats(keys: Collection[str]) -> list[Format]:
    """Return the richest of the well-known formats that the keys make up.

    Datasets often carry a prompt or a rendered text beside their messages, so the order here matters.
    """
    message_keys = [key for key in MESSAGE_COLUMNS if key in keys]
    if message_keys:
        return [Format("messages" if key == "messages" else "sharegpt", (key,)) for key in message_keys]
    if formats := _ALPACA.matches(keys) + _PROMPT_COMPLETION.matches(keys) + _QUESTION_ANSWER.matches(keys):
        return formats
    if formats := _INPUT_OUTPUT.matches(keys):
        return formats
    if "text" in keys:
        return [Format("text", ("text",))]
    return _QUERY_RESPONSE.matches(keys)


def _keys_of(columns: Iterable[str]) -> set[str]:
    return {column_key(name) for name in columns}


def _filled_keys(fields: dict[str, Any]) -> set[str]:
    return {column_key(name) for name, value in fields.items() if value not in (None, "", [])}
