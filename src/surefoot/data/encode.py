"""From examples to groups of tokens. Nothing is tokenised again after this."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from surefoot.data.dataset import DataSet
from surefoot.data.messages import Unusable
from surefoot.data.pictures import locate
from surefoot.data.template import Template, messages_of
from surefoot.errors import log
from surefoot.groups import Completion, Example, Group, Message, Picture, Reply

Marked = tuple[list[int], list[bool]]
"""A whole sequence, and which of its tokens are trained."""


@dataclass
class Encoder:
    template: Template
    vocabulary: int
    """Rows of the model's embedding."""
    limit: int | None = None
    prompt_limit: int | None = None
    cut: int = 0
    described: tuple[Example | None, list[Picture]] = (None, [])

    def encode_all(self, data: DataSet, kind: str, skipped_limit: float) -> list[Group]:
        """`kind` names the method below that encodes each row. Rows that cannot be used are counted and named."""
        groups, self.cut = [], 0
        for example in data.examples:
            try:
                if example.images and not self.template.pictures:
                    raise Unusable("it has images, which this model cannot take; see docs/models.md")
                groups.append(getattr(self, kind)(example))
            except Unusable as reason:
                data.skip(example, str(reason))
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

    def prompt(self, example: Example) -> Group:
        text = self.template.render(messages_of(example), example.tools, ask=True)
        if not (tokens := self.template.tokens(text, self.pictures(example))):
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
            end = self.template.tokenizer.eos_token_id
            tokens = self.template.bos + self.template.tokens(str(reply.content)) + ([] if end is None else [end])
            return self._group(example, [self._fit(tokens, [True] * len(tokens))])
        return self._group(example, self._turns(example, reply, example.train_history))

    def preference(self, example: Example) -> Group:
        """For DPO: the likelihood of each reply."""
        return self._ranked(example, [self._turns(example, reply, history=False)[-1] for reply in example.replies])

    def comparison(self, example: Example) -> Group:
        """For reward models: one score after each reply."""
        return self._ranked(example, [self.judged(example, reply) for reply in example.replies])

    def judged(self, example: Example, reply: Reply) -> Marked:
        """The score is read at the text's last token, as the value before one more that is never fed.

        transformers' classifiers skip a pad token at the end, so a template's last token is left out if it is one.
        """
        text = self.template.render(messages_of(example) + _as_turns(reply), example.tools)
        tokens = self.template.tokens(
            text.removesuffix(self.template.tokenizer.pad_token or "") or text, self.pictures(example)
        )
        tokens, marks = self._fit(tokens, [False] * len(tokens))
        return [*tokens, 0], [*marks, True]

    def _turns(self, example: Example, reply: Reply, history: bool) -> list[Marked]:
        """Each turn after the prefix that it sees in use. That is one sequence, unless the template rewrites turns."""
        prompt = messages_of(example)
        messages = prompt + _as_turns(reply)
        sequences: list[Marked] = []
        for index in range(1 if history else len(prompt), len(messages)):
            if messages[index]["role"] != "assistant":
                continue
            before, written = self.template.turn(messages[: index + 1], example.tools)
            seen, both = (self.template.tokens(text, self.pictures(example)) for text in (before, before + written))
            # Together if possible, as some tokenizers start any text with a space; apart if a token spans the seam.
            answer = both[len(seen) :] if both[: len(seen)] == seen else self.template.tokens(written)
            continues = sequences and seen[: len(sequences[-1][0])] == sequences[-1][0]
            marks = sequences.pop()[1] if continues else []
            sequences.append((seen + answer, marks + [False] * (len(seen) - len(marks)) + [True] * len(answer)))
        if not sequences:
            raise Unusable("it has no assistant turn")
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


def _as_turns(reply: Reply) -> list[Message]:
    return [{"role": "assistant", "content": reply.content}] if isinstance(reply.content, str) else list(reply.content)
