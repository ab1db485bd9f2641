"""Makes the draws of the user's code depend on the call, and not on the process that runs it."""

import random
import sys
from collections.abc import Iterable
from typing import Any


def seed_global_generators(seed: int) -> None:
    """Seeds `random`, and NumPy and torch if they are imported."""
    random.seed(seed)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(seed % 2**32)
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.manual_seed(seed)


def find_generators(values: Iterable[Any]) -> list[Any]:
    kinds: tuple[type, ...] = (random.Random,)
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.Generator, numpy_random.RandomState)
    return [value for value in values if isinstance(value, kinds)]


def seed_generators(generators: Iterable[Any]) -> None:
    """Seeds the given generators from the state of `random`, which stays as it is."""
    seeds = random.Random()
    seeds.setstate(random.getstate())
    for generator in generators:
        seed = seeds.getrandbits(32)
        if hasattr(generator, "seed"):
            generator.seed(seed)
        else:
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
