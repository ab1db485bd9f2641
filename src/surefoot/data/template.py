"""A tokenizer with its chat template: how conversations become text, and where a turn ends."""

import json
import re
from collections.abc import Sequence
from typing import Any

from surefoot.data.messages import Unusable
from surefoot.data.pictures import Pictures
from surefoot.errors import InputError, first_line
from surefoot.groups import Example, Message, Picture

PLAIN = "{prompt}{response}"
DIALOGUE = "User: {prompt}\n\nAssistant: {response}"
_MARK, _IMAGE = "<<reply>>", "\ufdd0"  # Unicode keeps this one for programs' own use.


class Template:
    def __init__(
        self,
        tokenizer: Any,
        text: str | None = None,
        dialogue: bool = False,
        closes: bool = True,
        pictures: Pictures | None = None,
    ) -> None:
        """`text` replaces the chat template. A tokenizer with neither gets `DIALOGUE` or `PLAIN`.

        The result becomes the tokenizer's own template, so that it is saved with the model. Unless it `closes`, it
        puts no end token after a reply.
        """
        self.tokenizer, self.pictures = tokenizer, pictures
        marked, first = tokenizer("a")["input_ids"], self.tokens("a")[:1]
        self.bos: list[int] = marked[: marked.index(first[0])] if first and first[0] in marked else []
        """What the tokenizer puts before any text."""
        self.takes_parts = bool(pictures and tokenizer.chat_template and not text)
        if text or not tokenizer.chat_template:
            bos = "".join(tokenizer.convert_ids_to_tokens(self.bos))
            tokenizer.chat_template = _as_jinja(text or (DIALOGUE if dialogue else PLAIN), bos, closes)
        self.knows_tools = "tool_calls" in str(tokenizer.chat_template)
        try:
            sample = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}])
        except Unusable as error:
            raise InputError(f"The model has a broken template: {error}. Give your own with template=.") from None
        closing = sample.rpartition(_MARK)[2] if _MARK in sample else ""
        self.specials = sorted(filter(str.strip, {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}))
        found = sorted((closing.find(token), -len(token), token) for token in self.specials if token in closing)
        self.end: str = found[0][2] if found else tokenizer.eos_token or ""
        """The token that ends an assistant's turn."""
        self.after_end: str | None = closing.partition(self.end)[2] if found else None
        self.closing = closing

    def stop_ids(self, configured: int | Sequence[int] | None) -> frozenset[int]:
        ids = [configured] if isinstance(configured, int) else list(configured or ())
        ends = self.tokenizer.convert_tokens_to_ids([self.end]) if self.end else []
        return frozenset(each for each in (*ids, *ends, self.tokenizer.eos_token_id) if each is not None)

    def tokens(self, text: str, pictures: Sequence[Picture] = ()) -> list[int]:
        """The template writes every special token itself, so the tokenizer adds none."""
        if not (pictures and self.pictures):
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        first, *others = map(self.tokens, text.split(self.pictures.tag))
        if len(others) > len(pictures):
            raise Unusable(f"its text holds the model's own image marker {self.pictures.tag}")
        pairs = zip(pictures, others, strict=False)
        return first + [token for picture, after in pairs for token in (*picture.tokens.tolist(), *after)]

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None, ask: bool = False) -> str:
        """With `ask`, the text ends where the assistant's next turn begins."""
        if not self.knows_tools:
            messages, tools = _tools_as_text(messages, tools), None
        messages = [message | {"content": self._content(message["content"])} for message in messages]
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=ask, tokenize=False)
        except Exception as error:
            raise Unusable(f"the chat template refuses it ({first_line(error)})") from None

    def between_turns(self, said: list[Message]) -> list[int]:
        """What follows an assistant's end token, up to where its next turn begins. Nothing earlier is rendered."""
        before = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARK}]
        try:
            text = self.render([*before, *said], ask=True).partition(_MARK)[2]
        except Unusable as reason:
            raise InputError(f"An observation cannot be shown to the model: {reason}.") from None
        return self.tokens(text if self.after_end is None else text.partition(self.end)[2])

    def written_call(self, name: str, arguments: dict[str, Any]) -> str:
        """A tool call as the model is meant to write it."""
        call = {"id": "a" * 9, "type": "function", "function": {"name": name, "arguments": arguments}}
        messages: list[Message] = [
            {"role": "user", "content": "a"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            return self.turn(messages, None)[1].removesuffix(self.end)
        except Unusable as reason:
            raise InputError(f"A tool call cannot be written for this model: {reason}.") from None

    def defused(self, text: str) -> str:
        """A tool's output stays text: a space breaks up whatever would become a special token."""
        for token in self.specials:
            text = text.replace(token, f"{token[0]} {token[1:]}")
        return text.replace(_IMAGE, "").encode(errors="replace").decode()

    def _content(self, text: str) -> str | list[dict[str, str]]:
        if not self.takes_parts:
            return text.replace(_IMAGE, self.pictures.tag if self.pictures else "")
        pieces = filter(None, re.split(f"({_IMAGE})", text))
        parts = [{"type": "image"} if piece == _IMAGE else {"type": "text", "text": piece} for piece in pieces]
        return parts or [{"type": "text", "text": ""}]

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
    """The prompt's turns. Images that have no tags go before the first user turn."""
    prompt = example.prompt or ""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not example.images:
        return messages
    tags = sum(message["content"].count("<image>") for message in messages)
    if tags not in (0, len(example.images)):
        raise Unusable(f"its prompt has {tags} <image> tags for {len(example.images)} images")
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    untagged = _IMAGE * (len(example.images) - tags)
    return [
        message | {"content": untagged * (message is first) + message["content"].replace("<image>", _IMAGE)}
        for message in messages
    ]


def _common_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _as_jinja(text: str, bos: str, closes: bool) -> str:
    opening, rest = text.split("{prompt}", 1)
    between, after = rest.split("{response}", 1)
    # The space before a reply belongs to its first token, so the prompt must not end in it.
    asking = between.rstrip(" ")
    space, opening, asking, after = (
        json.dumps(each, ensure_ascii=False) for each in (between[len(asking) :], opening, asking, after)
    )
    return (
        (f"{{{{ {json.dumps(bos, ensure_ascii=False)} }}}}" if bos else "")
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
