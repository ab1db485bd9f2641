"""Samples as many tokens on real weights with and without a JSON schema.

python benchmarks/constrained.py GSM8K_FOLDER [key=value ...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from sampling import timed
from step import trainer_for

from surefoot.rollout.server.constraints import grammar_for
from surefoot.rollout.server.protocol import ChatRequest
from surefoot.sampling.base import SamplingParams

PROMPTS = 4
SAMPLES = 8
TOKENS = 24
STEP = {"type": "object", "properties": {"says": {"type": "string"}, "value": {"type": "integer"}}}
STEP |= {"required": ["says", "value"], "additionalProperties": False}
SCHEMA = {"type": "array", "items": STEP, "minItems": TOKENS}
"""No reply can end within its limit."""


def main(gsm8k: str, *changes: str) -> None:
    with trainer_for("short", Path(gsm8k), 1, changes) as (trainer, setup):
        engine = trainer.source.rollouts.engine
        policy = replace(trainer.source.policy, banned=torch.tensor(sorted(engine.stop_rules.token_ids)))
        request = ChatRequest(messages=[{}], response_format={"type": "json_schema", "schema": SCHEMA})
        grammars = {"free": None, "schema": grammar_for(request, None, setup.inputs.encoder.template, "")}
        groups = setup.inputs.train[0].groups
        seconds = {name: [] for name in grammars}
        for _ in range(3):
            for name, grammar in grammars.items():
                params = [
                    SamplingParams(at, TOKENS, group=at % PROMPTS, grammar=grammar) for at in range(PROMPTS * SAMPLES)
                ]
                seconds[name].append(timed(engine, policy, [(groups[each.group].prompt, each) for each in params])[1])
    free, constrained = map(min, seconds.values())
    print(
        f"Free: {free:.2f} s. Under the schema: {constrained:.2f} s, which is {constrained / free:.2f} times as long."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
