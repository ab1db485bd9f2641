"""`surefoot chat`: a conversation in the terminal."""

import sys
from typing import Any

from surefoot.data.rows.task import Task
from surefoot.jobs.serve import served
from surefoot.reporting.console import printable
from surefoot.rollout.server.chat import Chat
from surefoot.rollout.server.protocol import ApiError, ChatRequest, Json
from surefoot.sampling.base import run_to_completion

HELP = "Type a message. /new forgets the conversation, /system TEXT begins one with that instruction, and /quit ends."


def run_chat(model: str, settings: dict[str, Any]) -> None:
    with served(model, settings) as completer:
        chat = completer.chat
        print(HELP, file=sys.stderr)
        messages: list[Json] = []
        task = chat.task
        first_column = next(iter(task.columns), "")
        while (line := _read_line(first_column)) is not None and line != "/quit":
            if line == "/new":
                messages = [message for message in messages if message["role"] == "system"]
            elif line.startswith("/system "):
                messages = [{"role": "system", "content": line.removeprefix("/system ")}]
            elif line:
                messages += _exchange(chat, messages, {"role": "user", "content": _question(task, line)})


def _question(task: Task, line: str) -> str:
    """Builds a terminal chat's user turn from the task's prompt format. `line` fills one column; it asks for others."""
    if not task.columns:
        return line
    first, *others = task.columns
    return task.fill({first: line} | {name: _read_line(name) or "" for name in others})


def _read_line(column: str) -> str | None:
    try:
        if sys.stdin.isatty():
            import readline  # noqa: F401  Gives `input` its line editing.

            return input(f"{printable(column)}> ").strip()
        return input().strip()
    except (EOFError, KeyboardInterrupt):
        return None


def _exchange(chat: Chat, earlier: list[Json], question: Json) -> list[Json]:
    """Prints the model's reply in a terminal chat, and returns question and reply, or nothing if refused or stopped."""
    printer = _ReplyPrinter()

    async def ask() -> Json:
        call = await chat.start(ChatRequest(messages=[*earlier, question]), False, printer.show)
        return call.choices[0].message

    try:
        reply = run_to_completion(ask())
    except ApiError as error:
        print(f"error: {printable(str(error))} /new begins again.", file=sys.stderr)
        return []
    except KeyboardInterrupt:
        print("\n[stopped]", file=sys.stderr)
        return []
    printer.show(0, reply)
    print(flush=True)
    return [question, reply]


class _ReplyPrinter:
    """Streams a reply as it grows: the answer to stdout, and the reasoning to stderr."""

    def __init__(self) -> None:
        self.shown = {"reasoning_content": "", "content": ""}

    def show(self, _: int, message: Json) -> None:
        for name, stream in (("reasoning_content", sys.stderr), ("content", sys.stdout)):
            text = message.get(name) or ""
            if self.shown[name].startswith(text):
                continue
            if name == "content" and self.shown["reasoning_content"] and not self.shown[name]:
                print("\n", file=sys.stderr, flush=True)
            print(printable(text.removeprefix(self.shown[name])), end="", file=stream, flush=True)
            self.shown[name] = text
