"""A metric in which another model judges each reply, through any OpenAI-compatible endpoint.

    JUDGE_URL=http://localhost:8080/v1 JUDGE_MODEL=my-judge \\
        mlkit optimize eval --adapter my-adapter --data validation.jsonl --metric examples/judge.py:agrees

If the endpoint needs a key, put it in JUDGE_API_KEY.
"""

import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

REQUESTS_AT_ONCE = 4
INSTRUCTIONS = (
    "You are given a question, a reference answer and a reply. "
    "Say in one sentence whether the reply agrees with the reference answer. Then end with the word YES or NO."
)
Chat = list[dict[str, str]]


def agrees(
    prompts: list[Chat | str], completions: list[Chat | str], references: list[list[str]], log_extra: Callable[..., Any]
) -> list[float | None]:
    """Give 1 to a reply that the judge accepts, 0 to one that it rejects, and None if it gives no verdict."""
    cases = [
        f"Question: {_last_text(prompt)}\n\nReference answer: {own_references[0]}\n\nReply: {_last_text(completion)}"
        for prompt, completion, own_references in zip(prompts, completions, references, strict=True)
    ]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        judgements = list(pool.map(_ask_judge, cases))
    log_extra("judgement", judgements)  # `eval --output` writes each beside its reply.
    return [_verdict(judgement) for judgement in judgements]


def _last_text(chat: Chat | str) -> str:
    """Return the text of the last message, without any reasoning before it."""
    text = chat if isinstance(chat, str) else chat[-1]["content"]
    return text.rpartition("</think>")[2].strip()


def _ask_judge(case: str) -> str:
    key = os.environ.get("JUDGE_API_KEY")
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": case}]
    response = requests.post(
        f"{os.environ['JUDGE_URL']}/chat/completions",
        json={"model": os.environ["JUDGE_MODEL"], "messages": messages},
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=60,
    )
    response.raise_for_status()
    return response.json()["choices"][0]["message"]["content"] or ""


def _verdict(judgement: str) -> float | None:
    verdicts = re.findall(r"\b(YES|NO)\b", judgement)
    return float(verdicts[-1] == "YES") if verdicts else None
