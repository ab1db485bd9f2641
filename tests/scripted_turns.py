"""Episodes in which the test writes the model's turns."""

import json

import numpy as np
from tiny import END

from surefoot.ops.draw import derive_seed
from surefoot.rollout.runner import RolloutRequest
from surefoot.sampling.base import Generation


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(trainer, scripts, limit=2000):
    """Episodes whose turns are given. Returns their group, and the prompt that each turn was asked with."""
    asked, tokenizer = [], trainer.inputs.tokenizer
    turns = {}
    for sibling, script in enumerate(scripts):
        seed = derive_seed(0, sibling)
        for number, text in enumerate(script):
            turns[derive_seed(seed, 2 * number) if number else seed] = (number, sibling, text)

    async def generate(prompt, params, images):
        number, sibling, text = turns[params.seed]
        asked.append((number, sibling, prompt.tolist()))
        tokens = np.array([*tokenizer.convert_tokens_to_ids(list(text)), END])
        return Generation(tokens, np.zeros(len(tokens)), "stop_token")

    trainer.rollouts.engine.generate = generate
    (group,) = trainer.rollouts.run(
        trainer.policy, RolloutRequest({0: trainer.inputs.train[0].groups[0]}, len(scripts), limit)
    )
    return group, [prompt for _, _, prompt in sorted(asked)]
