"""The trained chat format, as llama.cpp and Ollama take it."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from lora_ops.data.messages import Conversation, Message
from lora_ops.data.renderer import REPLY, SYSTEM, USER
from lora_ops.data.template import ChatTemplate
from mlkit_core.progress import Progress

_DEFAULT_SYSTEM = """{{%- if messages[0].role != 'system' %}}
{{%- set messages = [{{'role': 'system', 'content': {}}}] + messages %}}{{%- endif %}}
"""


class ChatFormat:
    def __init__(self, tokenizer: Any, system: str | None, progress: Progress) -> None:
        """`system` is the prompt for chats that have none."""
        self._template = ChatTemplate(tokenizer, ["system"], progress.warn if system else lambda warning: None)
        self._bos, self._system = tokenizer.bos_token or "", system
        tokenizer_adds_bos = bool(self._bos) and tokenizer.encode("a")[0] == tokenizer.bos_token_id
        self.adds_bos = tokenizer_adds_bos and self._prompt([USER]).startswith(self._bos)
        """Whether the runtime is to add the BOS, in place of the template's."""
        sources = self._template.sources
        self.jinja = sources["default"]
        if "tool_use" in sources:
            self.jinja = f"{{% if tools %}}{sources['tool_use']}{{% else %}}{self.jinja}{{% endif %}}"
        if system:
            self.jinja = _DEFAULT_SYSTEM.format(json.dumps(system, ensure_ascii=False)) + self.jinja

    def modelfile(self, gguf_name: str, stop_tokens: Iterable[str]) -> str:
        """With a template of its own, because Ollama would replace the file's by the closest one that it knows."""
        lines = [
            f"FROM ./{gguf_name}",
            "# The trained format for plain chats. It has no tools.",
            f'TEMPLATE """{self._go()}"""',
        ]
        lines += [f'SYSTEM """{self._system}"""'] if self._system else []
        lines += [f'PARAMETER stop "{token}"' for token in stop_tokens]
        return "\n".join(lines) + "\n"

    def _go(self) -> str:
        before_system, after_system, _ = self._markup([SYSTEM, USER])
        without_system, before_reply, after_reply, prompting = self._markup([USER, REPLY, USER])
        if self.adds_bos:
            before_system, without_system = (each.removeprefix(self._bos) for each in (before_system, without_system))
        prompt = _quoted(prompting)
        return (
            f"{{{{ if .System }}}}{_quoted(before_system)}{{{{ .System }}}}{_quoted(after_system)}"
            f"{{{{ else }}}}{_quoted(without_system)}{{{{ end }}}}"
            '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
            f"{_quoted(before_reply)}{{{{ .Content }}}}{_quoted(after_reply)}{{{{ end }}}}{{{{ end }}}}{prompt}"
        )

    def _markup(self, messages: Sequence[Message]) -> list[str]:
        """What the template writes before, between and after the messages."""
        return re.split("|".join(each["content"] for each in messages), self._prompt(messages))

    def _prompt(self, messages: Sequence[Message]) -> str:
        return self._template.prompt(Conversation(list(messages), [False] * len(messages)))


def _quoted(text: str) -> str:
    """As a Go string, so that no line break, quote or brace in it means anything to the Modelfile."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""
