"""Checking chats, and rendering them with a tokenizer's chat template."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, import_extra, suggest
from singax.data.columns import InvalidRows, RowError
from singax.data.text.tokenizer import Tokenizer

Messages = list[dict[str, Any]]

_CPU_SECONDS = 3.0
"""How long a template may take for one short chat."""
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function")
_EXAMPLE = 'write [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'


def parse_chats(cells: Sequence[Any]) -> list[Messages]:
    """The messages of each cell, which holds a list of them or its JSON.

    Raises:
        InvalidRows: A cell is no list of messages with a role and a content.
    """
    chats, errors = [], []
    for row, cell in enumerate(cells):
        if isinstance(cell, str):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        elif isinstance(cell, np.ndarray):  # as pandas gives a list in a Parquet file
            cell = cell.tolist()
        if mistake := _mistake(cell):
            errors.append(RowError(row, *mistake))
        else:
            chats.append([{k: v for k, v in each.items() if v is not None} for each in cell])
    if errors:
        raise InvalidRows(errors[:MAX_PROBLEMS_SHOWN])
    return chats


def _mistake(messages: Any) -> tuple[str, str | None] | None:
    if not isinstance(messages, list | tuple) or not messages:
        return "this is no list of messages", _EXAMPLE
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            return f'message {number} has no "role"', _EXAMPLE
        if role not in _ROLES:
            return f'message {number} has the unknown role "{role[:40]}"', suggest(role, _ROLES)
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            return f'message {number} has no text as its "content"', _EXAMPLE
    return None


def render_chats(
    tokenizer: Tokenizer, chats: Sequence[Messages]
) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """Yield each chat's text, and the span of characters of each of the assistant's turns.

    A chat that does not end with the assistant's turn ends with the prompt for one.

    Raises:
        InvalidRows: The template refuses a chat, fails, or does not end.
    """
    if not (template := tokenizer.settings.get("chat_template")):
        raise InputError(
            "the tokenizer has no chat template",
            hint="take an instruction-tuned model's, or write the rows as a `prompt` and an `answer`",
        )
    import_extra("jinja2", "hub", "a chat template")
    today = tokenizer.today and tokenizer.today.isoformat()
    settings = {"template": template, "variables": tokenizer.special_tokens, "today": today}
    lines = [settings | {"seconds": _CPU_SECONDS}, *chats]
    worker = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("chat_worker.py")],
        input="".join(json.dumps(line, default=str) + "\n" for line in lines).encode(),
        capture_output=True,
        check=False,
    )
    answers = worker.stdout.split(b"\n")[:-1]
    stopped = worker.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    for row in range(len(chats)):
        answer = json.loads(answers[row]) if row < len(answers) else stopped or "it takes too long"
        if isinstance(answer, str):
            raise InvalidRows([RowError(row, f"the chat template fails on this chat: {answer}")])
        yield answer[0], [(start, end) for start, end in answer[1]]
