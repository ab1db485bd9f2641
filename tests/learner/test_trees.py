"""Random trees against plain transformers, on one worker. test_workers.py does the same on two and three."""

import pytest
import torch
from random_trees import learner_for, our_result, plain_result, random_groups
from tiny import (
    ALONE,
    END,
    TEMPLATE,
    assert_same_tensors,
    group_of,
    load_plain,
    make_tokenizer,
    plain_gradients,
    plain_logprobs,
    save_model,
    take_step,
    trainer_for,
)
from tiny_families import HYBRIDS

from surefoot.algorithms import Term

NEWER = [*HYBRIDS, "gpt_oss", "deepseek_v3", "llama4_text", "gemma4_text"]


@pytest.mark.parametrize("family", ["llama", "windowed", "bloom", *NEWER])
def test_a_tree_gives_the_log_probs_and_gradients_of_its_sequences_run_alone(models, family):
    learner = learner_for(models(family), ALONE)
    assert learner.models["policy"].is_packed == (family != "bloom")
    for seed in [1, 3, 4] if family in NEWER else range(20):
        logprobs, gradients = our_result(learner, seed)
        expected_logprobs, expected_gradients = plain_result(models(family), seed)
        torch.testing.assert_close(logprobs, expected_logprobs, atol=1e-5, rtol=1e-5)
        # Gemma 4 does not scale its attention's logits down, which magnifies rounding.
        assert_same_tensors(gradients, expected_gradients, 1e-4 if family == "gemma4_text" else 1e-5)


def test_a_trajectory_knows_its_sequences():
    for seed in range(50):
        groups, leaves = random_groups(seed)
        for (index, sibling), expected in leaves.items():
            trajectory = groups[index].trajectories[sibling]
            assert [path.tolist() for path in trajectory.paths()] == sorted(expected)
            assert sum(leaf.length - leaf.shared for leaf in trajectory.leaves) == len(trajectory.tokens)


@pytest.mark.parametrize(("family", "budget", "computed"), [("llama", 99, 10), ("llama", 1, 20), ("bloom", 99, 20)])
def test_computed_and_flat_tokens_are_counted(models, family, budget, computed):
    """Three sequences of 7, 6 and 7 fed tokens. All begin with 4 tokens, and two of them with 6."""
    groups = [group_of([9, 9, 9, 9, 20], [30, 31, 32], [30, 40]), group_of([9, 9, 9, 9, 21], [50, 51, 52])]
    learner = learner_for(models(family), ALONE)
    learner.runner.budget = budget
    result = learner.forward_backward([Term("loss", "policy", groups, 1, lambda _, scores: (scores.values.sum(), {}))])
    assert (result.tokens_computed, result.tokens_flat) == (computed, 20)


# Only a conversation's last turn keeps what stands before its colon, as with reasoning.
REWRITING = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split(':')[-1]")


def conversation(*replies):
    turns = []
    for reply in replies:
        turns += [{"role": "user", "content": "go on"}, {"role": "assistant", "content": reply}]
    return turns


@pytest.mark.parametrize("budget", [999, 20])
@pytest.mark.parametrize("template", [TEMPLATE, REWRITING], ids=["keeping", "rewriting"])
def test_a_pair_that_forks_in_an_earlier_turn_counts_every_later_one(tmp_path, template, budget):
    tokenizer = make_tokenizer(template)
    folder = save_model(tmp_path, tokenizer=tokenizer)
    sides = conversation("c:d", "ee:ff", "g:hh", "ii:j"), conversation("c:d", "ek:l", "g:hh", "m:nn")
    row = {"chosen": sides[0], "rejected": sides[1]}
    with trainer_for(folder, "dpo", data=[row]) as trainer:
        trainer.learner.runner.budget = budget
        metrics, _, gradients = take_step(trainer)
    plain = load_plain(folder)

    def likelihood(turns):
        total = 0
        for at in (3, 5, 7):
            seen = tokenizer.encode(
                tokenizer.apply_chat_template(turns[:at], add_generation_prompt=True, tokenize=False)
            )
            written = [*tokenizer.encode(turns[at]["content"]), END]
            total += plain_logprobs(plain, [group_of(seen, written)])[0].sum()
        return total

    margin = trainer.config.loss.beta * (likelihood(sides[0]) - likelihood(sides[1]))
    (-torch.nn.functional.logsigmoid(margin - margin.detach())).backward()
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)
    assert metrics["trained_tokens"] == (6 + 5 + 5) + (5 + 5 + 5)
