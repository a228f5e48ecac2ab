"""Reward functions for sums.jsonl. They have TRL's signature, so they work in its GRPOTrainer too.

Each argument is a list with one item for each reply. The prompts are chats, so a completion is a list of messages.
"""

import re
from typing import Any

BRIEF_TOKENS = 12


def is_correct(completions: list[list[dict[str, str]]], answer: list[int], **kwargs: Any) -> list[float]:
    """Give 1 to a reply whose last number is the one in its row's `answer` column."""
    rewards = []
    for completion, expected in zip(completions, answer, strict=True):
        numbers = re.findall(r"\d+", completion[0]["content"])
        rewards.append(1.0 if numbers and int(numbers[-1]) == expected else 0.0)
    return rewards


def is_brief(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
    """Give 1 to a reply of a few tokens."""
    return [1.0 if len(token_ids) <= BRIEF_TOKENS else 0.0 for token_ids in completion_ids]
