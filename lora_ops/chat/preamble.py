"""Writes the Jinja that goes before a chat template, to rewrite what it cannot express into messages that it can.

Training renders with the very template that is saved with the adapter, so a server sends what was trained. The Jinja is
plain, because llama.cpp has an interpreter of its own. Each rewrite leaves a chat that does not need it unchanged.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Rewrite(NamedTuple):
    """A rewrite is one loop over a chat's messages, which makes up for one feature that a template lacks."""

    feature: str
    loop_body: str
    """This Jinja adds the message `m`, or what stands for it, to `mlkit.turns`."""
    warning: str
    """The user is told this when the rewrite is used."""
    needs: tuple[str, ...] = ()
    """The rewritten chat may use these features, which a later rewrite then provides if need be."""
    epilogue: str = ""
    """This Jinja runs after the loop."""


def _append_message(message: str) -> str:
    """Return Jinja that adds the value of the expression `message` to the rewritten chat."""
    return f"{{%- set mlkit.turns = mlkit.turns + [{message}] %}}"


def _rewrite_if(condition: str, body: str) -> str:
    """Return Jinja that runs `body` if the condition holds, and otherwise keeps the message as it is."""
    return f"{{%- if {condition} %}}{body}{{%- else %}}{_append_message('m')}{{%- endif %}}"


# In the Jinja below, `m` is the current message, and `mlkit.turns` is the list of messages that is being built.
_REASONING = r"""
{%- set text = '<think>\n' + m.reasoning_content + '\n</think>\n\n' + (m.content or '') %}
{%- set turn = {'role': 'assistant', 'content': text, 'tool_calls': m.tool_calls} if m.tool_calls
    else {'role': 'assistant', 'content': text} %}
"""
_CALLS = r"""
{%- set reply = namespace(text=m.content or '') %}
{%- for call in m.tool_calls %}
  {%- set arguments = call.function.arguments %}
  {%- set reply.text = reply.text + ('\n' if reply.text else '') + '<tool_call>\n{"name": '
      + (call.function.name | tojson) + ', "arguments": '
      + (arguments if arguments is string else (arguments | tojson)) + '}\n</tool_call>' %}
{%- endfor %}
{%- set turn = {'role': 'assistant', 'content': reply.text, 'reasoning_content': m.reasoning_content}
    if m.reasoning_content else {'role': 'assistant', 'content': reply.text} %}
"""
_TOOLS = r"""
{%- set listing = namespace(text='You can call these tools:\n<tools>') %}
{%- for tool in mlkit.tools %}{%- set listing.text = listing.text + '\n' + (tool | tojson) %}{%- endfor %}
{%- set own = m.content + '\n\n' if m.role == 'system' else '' %}
{%- set turn = {'role': 'system', 'content': own + listing.text + '\n</tools>'} %}
{%- set mlkit.turns = [turn] if m.role == 'system' else [turn, m] %}
"""
_JOIN_USERS = r"""
{%- set earlier = mlkit.turns[-1].content %}
{%- set joined = earlier + '\n\n' + m.content if earlier is string and m.content is string
    else ([{'type': 'text', 'text': earlier}] if earlier is string else earlier) + [{'type': 'text', 'text': '\n\n'}]
    + ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}
{%- set mlkit.turns = mlkit.turns[:-1] + [{'role': 'user', 'content': joined}] %}
"""
_AS_PARTS = r"""
{%- set parts = [{'type': 'text', 'text': m.content}] %}
{%- set turn = {'role': m.role, 'content': parts, 'tool_calls': m.tool_calls} if m.tool_calls
    else {'role': m.role, 'content': parts} %}
"""
_APPEND_AS_USER = _append_message("{'role': 'user', 'content': m.content}")

REWRITES = (
    Rewrite(
        "reasoning",
        _rewrite_if("m.role == 'assistant' and m.reasoning_content", _REASONING + _append_message("turn")),
        "The chat template has no field for reasoning, so it was written into the replies in <think> tags.",
    ),
    Rewrite(
        "tool_calls",
        _rewrite_if("m.tool_calls", _CALLS + _append_message("turn")),
        "The chat template drops tool calls, so they were written into the replies in <tool_call> tags.",
    ),
    Rewrite(
        "tool_results",
        _rewrite_if(
            "m.role == 'tool'",
            _append_message(r"{'role': 'user', 'content': '<tool_response>\n' + m.content + '\n</tool_response>'}"),
        ),
        "The chat template has no tool results, so they were written as user turns.",
        needs=("consecutive_users",),
    ),
    Rewrite(
        "later_system",
        _rewrite_if("m.role == 'system' and not loop.first", _APPEND_AS_USER),
        "The chat template has no place for a system message within a chat, so those were written as user turns.",
        needs=("consecutive_users",),
    ),
    Rewrite(
        "tools",
        _rewrite_if("mlkit.tools and loop.first", _TOOLS),
        "The chat template drops tool definitions, so they were added to the system prompt.",
        needs=("system",),
        epilogue="{%- set tools = none %}\n",
    ),
    Rewrite(
        "system",
        _rewrite_if("m.role == 'system' and loop.first", _APPEND_AS_USER)
        + "{%- if loop.index == 2 and messages[0].role == 'system' and m.role == 'user' %}"
        + "{%- set mlkit.turns = mlkit.turns[:1] %}"
        + _JOIN_USERS
        + "{%- endif %}",
        "The chat template has no system role, so system prompts were put before the first user turn.",
    ),
    Rewrite(
        "consecutive_users",
        _rewrite_if("m.role == 'user' and mlkit.turns and mlkit.turns[-1].role == 'user'", _JOIN_USERS),
        "The chat template needs the roles to alternate, so user turns that follow each other were joined.",
    ),
)
"""The rewrites run in this order."""

TEXTS_AS_PARTS = Rewrite("texts", _rewrite_if("m.content is string", _AS_PARTS + _append_message("turn")), warning="")
"""The other rewrites read and write texts, so this follows them for a template that reads only lists of parts."""


def preamble(rewrites: Iterable[Rewrite], defaults: Mapping[str, bool | str]) -> str:
    """Return the Jinja for these rewrites, or "" if there is nothing to do.

    `defaults` are values for the template's variables, which a caller of the template can still override.
    """
    parts = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {json.dumps(value)} %}}{{%- endif %}}\n"
        for name, value in defaults.items()
    ]
    for rewrite in rewrites:
        # Jinja hides a variable from a loop if it is set further down, unless it was first read outside one.
        parts.append(
            "{%- set mlkit = namespace(turns=[], tools=tools) %}\n"
            f"{{%- for m in messages %}}\n{rewrite.loop_body}\n{{%- endfor %}}\n"
            f"{{%- set messages = mlkit.turns %}}\n{rewrite.epilogue}"
        )
    if not parts:
        return ""
    return "{#- Added by mlkit: the form in which chats were trained. #}\n" + "".join(parts) + "{#- End of it. #}\n"
