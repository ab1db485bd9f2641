"""From examples to groups of tokens. Nothing is tokenised again after this."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from surefoot.data.dataset import DataSet
from surefoot.data.messages import Unusable
from surefoot.data.template import Template, messages_of
from surefoot.errors import log
from surefoot.groups import Completion, Example, Group, Message, Reply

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

    def encode_all(self, data: DataSet, kind: str, skipped_limit: float) -> list[Group]:
        """`kind` names the method below that encodes each row. Rows that cannot be used are counted and named."""
        groups, self.cut = [], 0
        for example in data.examples:
            try:
                if example.images:
                    raise Unusable("it has images, and only text can be trained on")
                groups.append(getattr(self, kind)(example))
            except Unusable as reason:
                data.skip(example, str(reason))
        data.examples = [group.example for group in groups]
        data.report(skipped_limit)
        if self.cut:
            log.warning(f"{data.name}: {self.cut} sequences were cut to {self.limit} tokens (limits.tokens).")
        return groups

    def prompt(self, example: Example) -> Group:
        tokens = self.template.tokens(self.template.render(messages_of(example), example.tools, ask=True))
        if not tokens:
            raise Unusable("its prompt is empty")
        self._check_prompt(len(tokens))
        return Group(example, self.checked(tokens))

    def demonstration(self, example: Example) -> Group:
        reply = example.replies[0]
        if example.prompt is None:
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
        tokens = self.template.tokens(text.removesuffix(self.template.tokenizer.pad_token or "") or text)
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
            seen, both = self.template.tokens(before), self.template.tokens(before + written)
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
                kept.append(Completion(self.checked(tokens), np.array([False, *marks[1:]]), reward=score))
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
    tails = (replace(each, tokens=each.tokens[shared:], trained=each.trained[shared:]) for each in sequences)
    return Group(example, first[:shared], tuple(tails))


def _as_turns(reply: Reply) -> list[Message]:
    return [{"role": "assistant", "content": reply.content}] if isinstance(reply.content, str) else list(reply.content)
