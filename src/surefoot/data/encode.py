"""From examples to groups of tokens. Nothing is tokenised again after this."""

from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import numpy as np

from surefoot.data.dataset import DataSet
from surefoot.data.messages import Unusable, as_prompt_text
from surefoot.data.pictures import locate
from surefoot.data.shapes import PURPOSES
from surefoot.data.template import Template
from surefoot.data.template.from_text import COLUMNS_VARIABLE
from surefoot.data.template.render import IMAGE
from surefoot.data.text import column_key
from surefoot.data.unseen import UnseenText
from surefoot.errors import log
from surefoot.groups import Completion, Example, Group, Message, Picture, Reply

Marked = tuple[list[int], list[bool]]
"""A whole sequence, and which of its tokens are trained."""
LONGEST_SWITCH = 40
"""Characters in a column that is passed to the chat template as a variable."""


@dataclass
class Encoder:
    template: Template
    vocabulary: int
    """Rows of the model's embedding."""
    limit: int | None = None
    prompt_limit: int | None = None
    cut: int = 0
    described: tuple[Example | None, list[Picture]] = (None, [])
    rendered: list[str] | None = None
    """While a data set is encoded: the texts that its current row has given."""
    filled_fields: set[str] = field(default_factory=set)
    """The text template's fields for which some row has a column."""

    def encode_all(
        self, data: DataSet, kind: str, skipped_limit: float, unseen: UnseenText | None = None
    ) -> list[Group]:
        """`kind` names the method below that encodes each row. Rows that cannot be used are counted and named."""
        groups = []
        self.cut = 0
        if self.template.fields:
            present = {column_key(name) for example in data.examples for name in example.row}
            self.filled_fields |= {name for name in self.template.fields if column_key(name) in present}
        for example in data.examples:
            self.rendered = []
            try:
                if example.images and not self.template.pictures:
                    raise Unusable("it has images, which this model cannot take; see docs/models.md")
                groups.append(getattr(self, kind)(example))
            except Unusable as reason:
                data.skip(example, str(reason))
                continue
            if unseen:
                unseen.add(data.name, example, self.rendered, PURPOSES[kind])
        self.rendered = None
        data.examples = [group.example for group in groups]
        data.report(skipped_limit)
        if self.cut:
            log.warning(f"{data.name}: {self.cut} sequences were cut to {self.limit} tokens (limits.tokens).")
        return groups

    def pictures(self, example: Example) -> list[Picture]:
        """A row's images are read once, however many sequences it gives."""
        if self.described[0] is not example:
            reader = self.template.pictures
            self.described = example, [reader.describe(source) for source in example.images] if reader else []
        return self.described[1]

    def template_for(self, example: Example) -> Template:
        """With the row's own switches, and the columns that a text template names."""
        variables: dict[str, Any] = {}
        for name, value in example.row.items():
            is_switch = isinstance(value, bool | int) or (isinstance(value, str) and 0 < len(value) <= LONGEST_SWITCH)
            if is_switch and self.template.reads(name):
                variables[name] = _as_switch(value)
        for name, value in (example.template_variables or {}).items():
            if self.template.reads(name):
                variables[name] = value
        if self.template.fields:
            cells = {column_key(name): value for name, value in example.row.items()}
            filled = [name for name in self.template.fields if name in self.filled_fields or column_key(name) in cells]
            variables[COLUMNS_VARIABLE] = {name: as_prompt_text(cells.get(column_key(name))) for name in filled}
        return self.template.with_variables(variables)

    def prompt(self, example: Example) -> Group:
        writer = self.template_for(example).writer
        messages = messages_of(example)
        if example.prefilled:
            text = writer.prefilled(messages[:-1], messages[-1], example.tools)
        else:
            text = writer.prompt(messages, example.tools)
        if not (tokens := self._tokens(text, example)):
            raise Unusable("its prompt is empty")
        self._check_prompt(len(tokens))
        ids = self.checked(tokens)
        if len(pictures := locate(ids, self.pictures(example))) < len(self.pictures(example)):
            raise Unusable("the chat template leaves out an image")
        return Group(example, ids, pictures=pictures)

    def demonstration(self, example: Example) -> Group:
        reply = example.replies[0]
        if example.prompt is None:
            if example.images:
                raise Unusable("it has images, and no prompt to hold them")
            tokens = self._plain_text(str(reply.content), example)
            return self._group(example, [self._fit(tokens, [True] * len(tokens))])
        return self._group(example, self._turns(example, reply, example.train_history))

    def preference(self, example: Example) -> Group:
        """For DPO: the likelihood of each reply."""
        sides = [self._turns(example, reply, history=False) for reply in example.replies]
        if any(len(sequences) > 1 for sequences in sides):
            raise Unusable("its sides differ over several turns, and the chat template rewrites the earlier ones")
        return self._ranked(example, [sequences[0] for sequences in sides])

    def comparison(self, example: Example) -> Group:
        """For reward models: one score after each reply."""
        return self._ranked(example, [self.judged(example, reply) for reply in example.replies])

    def judged(self, example: Example, reply: Reply) -> Marked:
        """The score is read at the text's last token, as the value before one more that is never fed.

        transformers' classifiers skip a pad token at the end, so a template's last token is left out if it is one.
        """
        text = self.template_for(example).writer.conversation(_conversation(example, reply), example.tools)
        tokens = self._tokens(text.removesuffix(self.template.tokenizer.pad_token or "") or text, example)
        tokens, marks = self._fit(tokens, [False] * len(tokens))
        return [*tokens, 0], [*marks, True]

    def _tokens(self, text: str, example: Example) -> list[int]:
        if self.rendered is not None:
            self.rendered.append(text)
        return self.template.tokens(text, self.pictures(example))

    def _plain_text(self, text: str, example: Example) -> list[int]:
        """Between one start token and one end token, whether or not the text has its own."""
        tokenizer = self.template.tokenizer
        tokens = self._tokens(text, example)
        if tokens[: len(self.template.bos)] != self.template.bos:
            tokens = self.template.bos + tokens
        ends = tuple(filter(None, (tokenizer.eos_token, self.template.end)))
        if tokenizer.eos_token and not text.rstrip().endswith(ends):
            tokens.append(tokenizer.eos_token_id)
        return tokens

    def _turns(self, example: Example, reply: Reply, history: bool) -> list[Marked]:
        """Each turn after the prefix that it sees in use. That is one sequence, unless the template rewrites turns."""
        writer = self.template_for(example).writer
        prompt = messages_of(example)
        messages = _conversation(example, reply)
        reply_start = len(prompt) - 1 if example.prefilled else len(prompt)
        sequences: list[Marked] = []
        for index in range(1 if history else reply_start, len(messages)):
            if messages[index]["role"] != "assistant" or messages[index].get("train") is False:
                continue
            before, written = writer.turn(messages[:index], messages[index], example.tools)
            if example.prefilled and index == reply_start:
                whole = before + written
                before = writer.prefilled(prompt[:-1], prompt[-1], example.tools)
                if not whole.startswith(before):
                    raise Unusable("the chat template rewrites its prefilled reply once that is finished")
                written = whole[len(before) :]
            seen = self._tokens(before, example)
            both = self._tokens(before + written, example)
            # Together if possible, as some tokenizers start any text with a space; apart if a token spans the seam.
            answer = both[len(seen) :] if both[: len(seen)] == seen else self.template.tokens(written)
            marks: list[bool] = []
            if sequences and seen[: len(sequences[-1][0])] == sequences[-1][0]:
                marks = sequences.pop()[1]
            sequences.append((seen + answer, marks + [False] * (len(seen) - len(marks)) + [True] * len(answer)))
        if not sequences:
            raise Unusable("it has no assistant turn to train")
        return [self._fit(*sequence) for sequence in sequences]

    def _fit(self, tokens: list[int], marks: list[bool]) -> Marked:
        self.cut += len(tokens) > (self.limit or len(tokens))
        return tokens[: self.limit], marks[: self.limit]

    def _ranked(self, example: Example, sequences: list[Marked]) -> Group:
        group = self._group(example, sequences, [reply.score for reply in example.replies])
        if not any(
            first.reward != second.reward and not np.array_equal(first.tokens, second.tokens)
            for first, second in combinations(group.completions, 2)
        ):
            raise Unusable(f"its replies do not differ within {self.limit} tokens (limits.tokens)")
        return group

    def _group(self, example: Example, sequences: list[Marked], scores: list[float] | None = None) -> Group:
        kept = []
        for (tokens, marks), score in zip(sequences, scores or [0.0] * len(sequences), strict=True):
            if any(marks[1:]):  # Nothing predicts the first token.
                end = len(marks) - marks[::-1].index(True)  # So a limit that falls inside an image leaves none of it.
                ids, trained = self.checked(tokens[:end]), np.array([False, *marks[1:end]])
                kept.append(Completion(ids, trained, reward=score, pictures=locate(ids, self.pictures(example))))
        if not kept:
            raise Unusable(f"no reply token is within its first {self.limit} tokens (limits.tokens)")
        if self.prompt_limit and example.prompt:
            self.prompt(example)  # Refuses a long one.
        return share_prompt(example, kept)

    def _check_prompt(self, length: int) -> None:
        if self.prompt_limit and length > self.prompt_limit:
            raise Unusable(f"its prompt is longer than limits.prompt_tokens={self.prompt_limit}")
        if self.limit and length >= self.limit:
            raise Unusable(f"its prompt leaves no room for a reply within {self.limit} tokens (limits.tokens)")

    def checked(self, tokens: list[int]) -> np.ndarray:
        if max(tokens) >= self.vocabulary:
            token = self.template.tokenizer.convert_ids_to_tokens(max(tokens))
            raise Unusable(f"its token {token!r} has no row among the model's {self.vocabulary} embeddings")
        return np.array(tokens, np.int32)


def share_prompt(example: Example, sequences: list[Completion]) -> Group:
    """Whole sequences as a group, whose prompt is what they have in common before anything is trained."""
    first = sequences[0].tokens
    shared = min(int(each.trained.argmax()) for each in sequences)
    for each in sequences[1:]:
        shared = int(np.append(each.tokens[:shared] != first[:shared], True).argmax())

    def tail(whole: Completion) -> Completion:
        own = tuple(picture for picture in whole.pictures if picture.start >= shared)
        return replace(whole, tokens=whole.tokens[shared:], trained=whole.trained[shared:], pictures=own)

    pictures = tuple(picture for picture in sequences[0].pictures if picture.start < shared)
    return Group(example, first[:shared], tuple(map(tail, sequences)), pictures)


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
    marked = []
    for message in messages:
        content = message["content"].replace("<image>", IMAGE)
        if message is first and not tags:
            content = IMAGE * len(example.images) + content
        marked.append(message | {"content": content})
    return marked


def _conversation(example: Example, reply: Reply) -> list[Message]:
    prompt = messages_of(example)
    turns = [{"role": "assistant", "content": reply.content}] if isinstance(reply.content, str) else list(reply.content)
    if example.prefilled:
        prefill = prompt.pop()
        turns[0] = prefill | turns[0] | {"content": prefill["content"] + turns[0]["content"]}
    return prompt + turns


def _as_switch(value: bool | int | str) -> bool | int | str:
    """A table's cells are all text."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    return value
