"""Tokenises examples into groups. Nothing is tokenised again after this."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from surefoot.data.conversations import conversation_of, messages_of
from surefoot.data.dataset import DataSet
from surefoot.data.image_processor import locate
from surefoot.data.prefixes import share_prompt
from surefoot.data.progress import with_progress
from surefoot.data.readers.text import column_key
from surefoot.data.row_checks import check_keeps_meaning
from surefoot.data.rows.hints import with_hint
from surefoot.data.rows.margins import margin_of
from surefoot.data.rows.messages import UnusableRow, as_prompt_text
from surefoot.data.rows.shapes import PURPOSES
from surefoot.data.template import Template
from surefoot.data.template.from_text import COLUMNS_VARIABLE
from surefoot.data.template.spelling import unmarked
from surefoot.data.unseen import UnseenText
from surefoot.errors import log
from surefoot.groups import Example, Group, ImageSpan, Message, Reply, Trajectory

LONGEST_SWITCH = 40
"""The most characters in a column that is passed to the chat template as a variable."""


class MaskedSequence(NamedTuple):
    tokens: list[int]
    loss_mask: list[bool]


@dataclass
class Encoder:
    template: Template
    vocabulary: int
    """The number of rows in the model's embedding."""
    limit: int | None = None
    prompt_limit: int | None = None
    trained: str = "replies"
    """Which tokens are trained, as set by `loss.tokens`."""
    cut: int = 0
    described: tuple[Example | None, list[ImageSpan]] = (None, [])
    rendered: list[str] | None = None
    """The texts that have been rendered from the row that is being encoded."""
    filled_fields: set[str] = field(default_factory=set)
    """The text template's fields for which some row has a column."""
    has_begun: bool = False
    """Whether the run is resumed. Its rows then skip the checks that only a new run must pass."""
    has_named_margin: bool = False

    def encode_all(
        self, data: DataSet, kind: str, skipped_limit: float, unseen: UnseenText | None = None, hint: str | None = None
    ) -> list[Group]:
        """Tokenises a data set into groups of a `kind`, such as `preference`. It skips and reports unusable rows."""
        groups = []
        self.cut = 0
        self.find_filled_fields(data)
        for example in with_progress(data.examples, data.name, "tokenised", len(data.examples)):
            try:
                groups.append(self.encode(example, kind, data.name, unseen, hint))
            except UnusableRow as reason:
                data.skip(example, str(reason))
        data.examples = [group.example for group in groups]
        self.report(data, skipped_limit)
        return groups

    def find_filled_fields(self, data: DataSet) -> None:
        if self.template.fields:
            present = {column_key(name) for example in data.examples for name in example.row}
            self.filled_fields |= {name for name in self.template.fields if column_key(name) in present}

    def encode(
        self,
        example: Example,
        kind: str,
        data_name: str = "",
        unseen: UnseenText | None = None,
        hint: str | None = None,
    ) -> Group:
        """Tokenises one row into a group of a `kind`, such as `prompt` or `preference`, or raises UnusableRow."""
        if example.images and not self.template.image_processor:
            raise UnusableRow("it has images, which this model cannot take; see docs/models.md")
        if not self.has_begun:
            check_keeps_meaning(example, self.template)
        self.rendered = []
        try:
            if hint:
                group = self._with_hint(example, kind, hint)
            else:
                group = getattr(self, kind)(example)
            if unseen:
                unseen.add(data_name, example, self.rendered, PURPOSES[kind])
        finally:
            self.rendered = None
        return group

    def report(self, data: DataSet, skipped_limit: float) -> None:
        data.report(skipped_limit)
        if self.cut:
            log.warning(f"{data.name}: {self.cut} sequences were cut to {self.limit} tokens (limits.tokens).")

    def _with_hint(self, example: Example, kind: str, column: str) -> Group:
        example = replace(example, train_history=False)  # The earlier turns come before the hint.
        encode = getattr(self, kind)
        return _beside(encode(example), encode(with_hint(example, column)))

    def images(self, example: Example) -> list[ImageSpan]:
        """Returns the token spans of a row's images, which are read once however many sequences the row gives."""
        if self.described[0] is not example:
            spans = []
            if processor := self.template.image_processor:
                spans = [processor.describe(source) for source in example.images]
                if spans and any(processor.tag in message["content"] for message in messages_of(example)):
                    raise UnusableRow(f"its text holds the model's own image marker {processor.tag}")
            self.described = (example, spans)
        return self.described[1]

    def template_for(self, example: Example) -> Template:
        """Returns the chat template with a data row's own template variables, and the columns that it refers to."""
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

    def task(self, example: Example) -> Group:
        """Encodes an agent's task with an empty prompt, since its prompts are known only once it makes its calls."""
        return Group(example, np.empty(0, np.int32))

    def prompt(self, example: Example) -> Group:
        writer = self.template_for(example).writer
        messages = messages_of(example)
        if example.prefilled:
            text = writer.prefilled(messages[:-1], messages[-1], example.tools)
        else:
            text = writer.prompt(messages, example.tools)
        tokens = self._tokens(text, example)
        if not tokens:
            raise UnusableRow("its prompt is empty")
        self._check_prompt(len(tokens))
        ids = self.checked(tokens)
        images = locate(ids, self.images(example))
        if len(images) < len(self.images(example)):
            raise UnusableRow("the chat template leaves out an image")
        return Group(example, ids, images=images)

    def demonstration(self, example: Example) -> Group:
        reply = example.replies[0]
        if example.prompt is None:
            if example.images:
                raise UnusableRow("it has images, and no prompt to hold them")
            tokens = self._plain_text(str(reply.content), example)
            return self._group(example, [[self._truncate(tokens, [True] * len(tokens))]])
        messages = conversation_of(example, reply)
        # A row that marks a turn as not to be trained has said what it wants.
        if self.trained == "replies" or any(message.get("train") is False for message in messages):
            return self._group(example, [self._turns(example, reply, example.train_history)])
        return self._group(example, [[self._whole_conversation(example, messages)]])

    def _whole_conversation(self, example: Example, messages: list[Message]) -> MaskedSequence:
        """Tokenises a finished conversation as the template writes it, with whatever follows the last turn."""
        tokens = self._tokens(self.template_for(example).writer.conversation(messages, example.tools), example)
        image_tokens = {token for image in self.images(example) for token in image.tokens.tolist()}
        loss_mask = [token not in image_tokens for token in tokens]
        if self.trained == "conversations" and not example.train_history:
            for position, token in enumerate(self.prompt(example).prompt[: len(tokens)]):
                if token != tokens[position]:
                    break
                loss_mask[position] = False
        return self._truncate(tokens, loss_mask)

    def prompt_and_reply(self, example: Example) -> Group:
        """Tokenises a row both as a prompt to sample from and as a demonstration. A distillation step picks one."""
        if example.prompt is None:
            raise UnusableRow("it has no prompt to sample from")
        return replace(self.prompt(example), given=self.demonstration(example))

    def replies(self, example: Example) -> Group:
        """Tokenises a row's one or several replies into a group, for a user-written training loop."""
        if not example.replies:
            raise UnusableRow("it has no reply")
        if len(example.replies) == 1:
            return self.demonstration(example)
        return self.rating(example)

    def preference(self, example: Example) -> Group:
        """Encodes ranked replies for DPO, which scores the likelihood of each."""
        if "margin" in example.row and not self.has_named_margin:
            self.has_named_margin = True
            log.warning(f"{example.file}: only algorithm=reward reads `margin`, as in TRL. For DPO, see loss.margin.")
        return self._ranked(example, [self._scored(example, reply) for reply in example.replies])

    def rating(self, example: Example) -> Group:
        """Encodes labelled replies for KTO, each with its label as its reward."""
        replies = [self._scored(example, reply) for reply in example.replies]
        return self._group(example, replies, [reply.score for reply in example.replies])

    def comparison(self, example: Example) -> Group:
        """Encodes ranked replies for a reward model, which gives one score after each."""
        margin = np.array([margin_of(example)])  # [1]
        group = self._ranked(example, [[self.scored_sequence(example, reply)] for reply in example.replies])
        return group.with_trajectories(each.with_columns(margin=margin) for each in group.trajectories)

    def scored_sequence(self, example: Example, reply: Reply, sampled: Collection[str] = ()) -> MaskedSequence:
        """Tokenises a reply for a reward model. A dummy loss token at the end puts the score on the last real token.

        transformers' classifiers skip a pad token at the end, so a template's last token is left out if it is one.
        `sampled` are special tokens that the policy wrote as such, and which the reply's text therefore stands for.
        """
        writer = self.template_for(example).keeping(sampled).writer
        text = writer.conversation(conversation_of(example, reply), example.tools)
        tokens = self._tokens(text.removesuffix(self.template.tokenizer.pad_token or "") or text, example)
        kept = self._truncate(tokens, [False] * len(tokens))
        return MaskedSequence([*kept.tokens, 0], [*kept.loss_mask, True])

    def _scored(self, example: Example, reply: Reply) -> list[MaskedSequence]:
        """Returns the tokens whose likelihood stands for a reply in DPO and KTO."""
        if self.trained == "replies":
            return self._turns(example, reply, history=False)
        return [self._whole_conversation(replace(example, train_history=False), conversation_of(example, reply))]

    def _tokens(self, text: str, example: Example) -> list[int]:
        if self.rendered is not None:
            self.rendered.append(unmarked(text))
        return self.template.tokens(text, self.images(example))

    def _plain_text(self, text: str, example: Example) -> list[int]:
        """Tokenises plain text between one start token and one end token, whether or not the text has its own."""
        tokenizer = self.template.tokenizer
        if not self.template.writer.is_formatted(text):
            text = self.template.control.in_messages.marked(text)
        tokens = self._tokens(text, example)
        if tokens[: len(self.template.bos)] != self.template.bos:
            tokens = self.template.bos + tokens
        ends = tuple(filter(None, (tokenizer.eos_token, self.template.end)))
        if tokenizer.eos_token and not text.rstrip().endswith(ends):
            tokens.append(tokenizer.eos_token_id)
        return tokens

    def _turns(self, example: Example, reply: Reply, history: bool) -> list[MaskedSequence]:
        """Tokenises each trained chat turn after its context at inference: one sequence, unless turns are rewritten."""
        messages = conversation_of(example, reply)
        reply_start = len(messages_of(example)) - example.prefilled
        renderer = self.template.writer.renderer
        if not renderer.style.parallel_calls:  # Each of a turn's calls is then trained as a turn.
            reply_start = len(renderer.with_calls_arranged(messages[:reply_start]))
            messages = renderer.with_calls_arranged(messages)
        sequences: list[MaskedSequence] = []
        for index in range(1 if history else reply_start, len(messages)):
            if messages[index]["role"] != "assistant" or messages[index].get("train") is False:
                continue
            is_prefilled = example.prefilled and index == reply_start
            context, answer = self._turn(example, messages[: index + 1], is_prefilled)
            loss_mask: list[bool] = []
            if sequences and context[: len(sequences[-1].tokens)] == sequences[-1].tokens:
                loss_mask = sequences.pop().loss_mask
            loss_mask = loss_mask + [False] * (len(context) - len(loss_mask)) + [True] * len(answer)
            sequences.append(MaskedSequence(context + answer, loss_mask))
        if not sequences:
            raise UnusableRow("it has no assistant turn to train")
        return [self._truncate(*sequence) for sequence in sequences]

    def _turn(self, example: Example, messages: list[Message], is_prefilled: bool) -> tuple[list[int], list[int]]:
        """Returns a conversation's prompt tokens before its last message, and the tokens of that message."""
        writer = self.template_for(example).writer
        before, written = writer.turn(messages[:-1], messages[-1], example.tools)
        if is_prefilled:
            whole = before + written
            *earlier, prefill = messages_of(example)
            before = writer.prefilled(earlier, prefill, example.tools)
            if not whole.startswith(before):
                raise UnusableRow("the chat template rewrites its prefilled reply once that is finished")
            written = whole[len(before) :]
        context = self._tokens(before, example)
        both = self._tokens(before + written, example)
        # Together if possible, as some tokenizers start any text with a space; apart if a token spans the seam.
        if both[: len(context)] == context:
            return context, both[len(context) :]
        return context, self.template.tokens(written)

    def _truncate(self, tokens: list[int], loss_mask: list[bool]) -> MaskedSequence:
        if self.limit and len(tokens) > self.limit:
            self.cut += 1
        return MaskedSequence(tokens[: self.limit], loss_mask[: self.limit])

    def _ranked(self, example: Example, replies: list[list[MaskedSequence]]) -> Group:
        group = self._group(example, replies, [reply.score for reply in example.replies])
        for first, second in combinations(group.trajectories, 2):
            if first.reward != second.reward and not np.array_equal(first.tokens, second.tokens):
                return group
        within = f" within {self.limit} tokens (limits.tokens)" if self.limit else ""
        raise UnusableRow(f"its replies do not differ{within}")

    def _group(self, example: Example, replies: list[list[MaskedSequence]], scores: list[float] | None = None) -> Group:
        kept = []
        for sequences, score in zip(replies, scores or [0.0] * len(replies), strict=True):
            # Nothing predicts the first token.
            trained = [self._trimmed(example, sequence, score) for sequence in sequences if any(sequence.loss_mask[1:])]
            if trained:
                kept.append(trained)
        if not kept:
            raise UnusableRow(f"no reply token is within its first {self.limit} tokens (limits.tokens)")
        if self.prompt_limit and example.prompt:
            self.prompt(example)  # Refuses a prompt that is too long.
        return share_prompt(example, kept)

    def _trimmed(self, example: Example, sequence: MaskedSequence, score: float) -> Trajectory:
        """Builds a trajectory that ends at the last trained token, so that no part of a cut image is left."""
        end = len(sequence.loss_mask) - sequence.loss_mask[::-1].index(True)
        ids = self.checked(sequence.tokens[:end])
        loss_mask = np.array([False, *sequence.loss_mask[1:end]])
        return Trajectory(ids, loss_mask, reward=score, images=locate(ids, self.images(example)))

    def _check_prompt(self, length: int) -> None:
        if self.prompt_limit and length > self.prompt_limit:
            raise UnusableRow(f"its prompt is longer than limits.prompt_tokens={self.prompt_limit}")
        if self.limit and length >= self.limit:
            raise UnusableRow(f"its prompt leaves no room for a reply within {self.limit} tokens (limits.tokens)")

    def checked(self, tokens: list[int]) -> np.ndarray:
        if max(tokens) >= self.vocabulary:
            token = self.template.tokenizer.convert_ids_to_tokens(max(tokens))
            raise UnusableRow(f"its token {token!r} has no row among the model's {self.vocabulary} embeddings")
        return np.array(tokens, np.int32)


def _beside(group: Group, hinted: Group) -> Group:
    """Returns `group` with the prompt of its `hinted` version attached, for the teacher."""
    for own, teachers in zip(group.trajectories, hinted.trajectories, strict=True):
        if not np.array_equal(own.tokens, teachers.tokens):
            raise UnusableRow("with the hint, its reply is cut (limits.tokens) or written otherwise")
    given = None
    if group.given and hinted.given:
        given = _beside(group.given, hinted.given)
    return replace(group, given=given, hinted=Group(group.example, hinted.prompt, images=hinted.images))


def _as_switch(value: bool | int | str) -> bool | int | str:
    """Turns the text "true" or "false" into a bool, since a table's cells are all text."""
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    return value
