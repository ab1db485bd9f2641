"""A tokenizer with its chat template: how conversations become text, and where a turn ends."""

import json
from collections.abc import Sequence
from typing import Any

from surefoot.data.messages import Unusable
from surefoot.errors import InputError, first_line
from surefoot.groups import Example, Message

PLAIN = "{prompt}{response}"
DIALOGUE = "User: {prompt}\n\nAssistant: {response}"
_MARK = "<<reply>>"


class Template:
    def __init__(self, tokenizer: Any, text: str | None = None, dialogue: bool = False, closes: bool = True) -> None:
        """`text` replaces the chat template. A tokenizer with neither gets `DIALOGUE` or `PLAIN`.

        The result becomes the tokenizer's own template, so that it is saved with the model. Unless it `closes`, it
        puts no end token after a reply.
        """
        self.tokenizer = tokenizer
        first = tokenizer("a")["input_ids"][:1]
        self.bos: list[int] = first if first == [tokenizer.bos_token_id] else []
        if text or not tokenizer.chat_template:
            tokenizer.chat_template = _as_jinja(text or (DIALOGUE if dialogue else PLAIN), bool(self.bos), closes)
        self.knows_tools = "tool_calls" in str(tokenizer.chat_template)
        try:
            sample = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}])
        except Unusable as error:
            raise InputError(f"The model has a broken template: {error}. Give your own with template=.") from None
        closing = sample.rpartition(_MARK)[2] if _MARK in sample else ""
        specials = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}
        found = sorted(
            (closing.find(token), -len(token), token) for token in specials if token.strip() and token in closing
        )
        self.end: str = found[0][2] if found else tokenizer.eos_token or ""
        """The token that ends an assistant's turn."""
        self.after_end: str | None = closing.partition(self.end)[2] if found else None
        self.closing = closing

    def stop_ids(self, configured: int | Sequence[int] | None) -> frozenset[int]:
        ids = [configured] if isinstance(configured, int) else list(configured or ())
        ends = self.tokenizer.convert_tokens_to_ids([self.end]) if self.end else []
        return frozenset(each for each in (*ids, *ends, self.tokenizer.eos_token_id) if each is not None)

    def tokens(self, text: str) -> list[int]:
        """The template writes every special token itself, so the tokenizer adds none."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant's next turn begins."""
        if not self.knows_tools:
            messages, tools = _tools_as_text(messages, tools), None
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=ask, tokenize=False)
        except Exception as error:
            raise Unusable(f"the chat template refuses it ({first_line(error)})") from None

    def turn(self, messages: list[Message], tools: list[dict[str, Any]] | None) -> tuple[str, str]:
        """What the model sees before the last message, and what it should then write, up to its end token."""
        before, full = self.render(messages[:-1], tools, ask=True), self.render(messages, tools)
        shared = _common_length(before, full)
        reply = full[shared:]
        if self.after_end is None:
            reply = reply.removesuffix(self.closing) + self.end
        else:
            reply = reply.removesuffix(self.after_end)
        content = messages[-1].get("content") or ""
        # Some templates open a reasoning block only when asking, or drop the reasoning from a finished turn.
        dropped = "</think>" in content and "</think>" not in reply
        if (shared < len(before) or dropped) and not messages[-1].get("tool_calls"):
            opened = before[shared:].strip()
            reply = (content.removeprefix(opened).lstrip("\n") if opened else content) + self.end
        return before, reply


def messages_of(example: Example) -> list[Message]:
    prompt = example.prompt or ""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _common_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _as_jinja(text: str, bos: bool, closes: bool) -> str:
    opening, rest = text.split("{prompt}", 1)
    between, after = rest.split("{response}", 1)
    # The space before a reply belongs to its first token, so the prompt must not end in it.
    asking = between.rstrip(" ")
    space, opening, asking, after = (
        json.dumps(each, ensure_ascii=False) for each in (between[len(asking) :], opening, asking, after)
    )
    return (
        ("{{ bos_token }}" if bos else "")
        + "{% for message in messages %}{% if message.role == 'system' %}{{ message.content ~ '\\n\\n' }}"
        + f"{{% elif message.role == 'assistant' %}}{{{{ {space} ~ message.content ~ {after} }}}}"
        + ("{{ eos_token }}" if closes else "")
        + f"{{% else %}}{{{{ {opening} ~ message.content ~ {asking} }}}}{{% endif %}}{{% endfor %}}"
    )


def _tools_as_text(messages: list[Message], tools: list[dict[str, Any]] | None) -> list[Message]:
    """For templates that would silently leave tools out: the Hermes convention, written into ordinary turns."""

    def tagged(tag: str, value: Any) -> str:
        return f"<{tag}>\n{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}\n</{tag}>"

    plain = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": tagged("tool_response", message["content"])}
        elif message.get("tool_calls"):
            calls = [tagged("tool_call", call["function"]) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join(filter(None, [message.get("content"), *calls]))}
        plain.append(message)
    if tools:
        system = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, tagged("tools", tools)])})
    return plain
