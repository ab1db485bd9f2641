"""Short ways to grade in tests."""

from surefoot.config import Config
from surefoot.config.sections import Grading
from surefoot.groups import Example
from surefoot.rewards import Sample
from surefoot.rewards.graders import Graders
from surefoot.rewards.names import rewards_by_name


def specs(rewards):
    return Config(rewards=rewards).rewards


def graders(rewards, processes=1, **settings):
    given = specs(rewards)
    return Graders(rewards_by_name(given), Grading(**settings), processes)


def sample(completion, gold=None, prompt="Q", source="", tokens=(), max_tokens=None, **row):
    return Sample(Example(prompt, gold=gold, row=row, source=source), completion, tokens, max_tokens=max_tokens)


def grade(pool, samples):
    samples = list(samples)
    futures = [pool.submit(one) for one in samples]
    in_groups = pool.grade_groups([[one] for one in samples])
    return [future.result(timeout=60) | own for future, (own,) in zip(futures, in_groups, strict=True)]


def values(scores):
    return {name: score.value for name, score in scores.items()}
