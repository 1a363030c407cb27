"""Renders a chat template, as a program of its own with limits on its time and memory.

Jinja's sandbox keeps a template from reaching Python, but not from looping or filling the memory.
The first line of the input has the template and its variables, and each further line a chat. Each
gets one line of output. This file imports nothing of singax, so that it starts quickly.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import partial
from os.path import commonprefix
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

_MEMORY_BYTES = 1 << 30
_MAX_ADDED_CHARACTERS = 1 << 17
_MARKER = "\ue000marker\ue001"

Messages = list[dict[str, Any]]


class _GenerationTag(jinja2.ext.Extension):
    """Transformers' ``{% generation %}`` block, which renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _compile(template: str, variables: dict[str, str], today: str | None) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals |= {"raise_exception": _raise, "tools": None, "documents": None}
    if today:
        environment.globals["strftime_now"] = datetime.fromisoformat(today).strftime
    return environment.from_string(template, variables)


def _render(template: jinja2.Template, messages: Messages, *, prompt: bool) -> str:
    return template.render(messages=messages, add_generation_prompt=prompt)


def _turn(template: jinja2.Template, messages: Messages, at: int, text: str) -> tuple[int, int]:
    """Where in ``text`` the assistant's message ``at`` lies, with what the template ends it with."""
    if at:
        before = _render(template, messages[:at], prompt=True)
        through = _render(template, messages[: at + 1], prompt=False)
        if text.startswith(through) and through.startswith(before) and through != before:
            return len(before), len(through)
    # The template writes the last turns unlike earlier ones, so a marker must find the message.
    marked = [*messages[:at], messages[at] | {"content": _MARKER}, *messages[at + 1 :]]
    before, found, after = _render(template, marked, prompt=_is_open(messages)).partition(_MARKER)
    if not found:
        _raise(f"it does not show message {at + 1}, the assistant's")
    ending = _render(template, marked[: at + 1], prompt=False).partition(_MARKER)[2]
    end = len(text) - _shared(after[::-1], text[::-1]) + _shared(after, ending)
    return _shared(before, text), end


def _shared(first: str, second: str) -> int:
    """The number of characters that two texts begin with alike."""
    return len(commonprefix([first, second]))  # noqa: RUF071


def _is_open(messages: Messages) -> bool:
    return bool(messages[-1]["role"] != "assistant")


def _answer(template: jinja2.Template, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
    """A chat's text, and the spans of the assistant's turns. An open chat gets the next prompt."""
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    text = _render(template, messages, prompt=_is_open(messages))
    if len(text) > 10 * len(json.dumps(messages)) + _MAX_ADDED_CHARACTERS:
        _raise(f"it makes {len(text):,} characters of this chat")
    return text, [_turn(template, messages, at, text) for at in turns]


def main() -> None:
    with suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    settings = json.loads(input())
    seconds, template = settings.pop("seconds"), None
    for line in sys.stdin:
        messages = json.loads(line)
        # The signal ends this process, even inside one long operation.
        signal.setitimer(signal.ITIMER_PROF, seconds * (1 + len(messages) / 100))
        try:
            template = template or _compile(**settings)
            print(json.dumps(_answer(template, messages)), flush=True)
        except Exception as error:  # A template can raise anything.
            cause = "it needs too much memory" if isinstance(error, MemoryError) else str(error)
            print(json.dumps(cause[:500]))
            return


if __name__ == "__main__":
    main()
