"""A reward that was written for another tool gets what it gets there."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from real_templates import real_tokenizer
from rewards.grading import grade, graders, sample, values
from scripted_turns import call, play
from tiny import save_model, trainer_for
from toy_rewards import add

from surefoot import InputError
from surefoot.rollout.runner import RolloutRequest
from surefoot.sampling.base import Generation


def random_script(rng, thinks):
    """The model's turns: some with calls, and then an answer."""
    turns = []
    for number in range(rng.randint(0, 3), -1, -1):
        parts = [rng.choice(["", "Let me see.", "Zoë 你好"]) if number else rng.choice(["It is 7.", "a\n\nb"])]
        for _ in range(number and rng.randint(1, 2)):
            arguments = {"a": rng.randrange(99), "b": rng.randrange(99)}
            parts.append(f"<tool_call>\n{json.dumps({'name': 'add', 'arguments': arguments})}\n</tool_call>")
        thinking = f"<think>\nhm {number}\n</think>\n\n" if thinks else ""
        turns.append(thinking + "\n".join(filter(None, parts)) + "<|im_end|>")
    return turns


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_a_reward_gets_the_messages_that_trl_gives_it(public_data, tmp_path, name):
    trl = pytest.importorskip("trl")
    import datasets

    tokenizer = real_tokenizer(public_data, name)
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "</s>"
    model = save_model(tmp_path / "model", tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=4000)
    rows = [{"prompt": [{"role": "user", "content": "Add."}], "file": str(tmp_path / "seen")}]

    def spy(prompts, completions, completion_ids, file):
        Path(file[0]).write_text(json.dumps([prompts, completions, completion_ids]))
        return [0.0] * len(completions)

    def encoded(script):
        return [tokenizer(turn, add_special_tokens=False)["input_ids"] for turn in script]

    plain = {"use_cpu": True, "bf16": False, "report_to": "none", "max_completion_length": 3000}
    config = trl.GRPOConfig(output_dir=tmp_path / "peer", **plain)
    data = datasets.Dataset.from_list(rows)
    peer = trl.GRPOTrainer(model, spy, config, data, processing_class=tokenizer, tools=[add])
    peer._sync_tool_dicts, peer._async_tool_dicts = [{"add": add}], [{}]
    with trainer_for(model, data=rows, tools=[add], rewards=spy) as trainer:
        for seed in range(12):
            script = random_script(random.Random(seed), thinks=name == "qwen3")
            theirs, ours = iter(encoded(script)), iter(encoded(script))
            peer._generate_single_turn = lambda *_, turns=theirs, **__: ([next(turns)], None, None)
            _, completion_ids, _, completions, *_ = peer._generate([rows[0]["prompt"]])

            async def generate(prompt, params, images, turns=ours):
                tokens = np.array(next(turns))
                return Generation(tokens, np.zeros(len(tokens)), "stop_token")

            trainer.rollouts.engine.generate = generate
            trainer.rollouts.run(trainer.policy, RolloutRequest({0: trainer.inputs.train[0].groups[0]}, 1, 3000))
            assert json.loads((tmp_path / "seen").read_text()) == [[rows[0]["prompt"]], completions, completion_ids]


def test_the_other_tools_rewards_see_the_whole_episode(roomy):
    class ORM:
        pass

    class Swift(ORM):
        def __call__(self, completions, messages):
            return [[turn["role"] for turn in turns].count("tool") for turns in messages]

    def verl(solution_str):
        return "12" in solution_str and solution_str.endswith("done")

    def open_rlhf(queries, prompts, labels):
        return {
            "rewards": np.array(["12" in query for query in queries], float),
            "extra_logs": {"n": [5] * len(queries)},
        }

    with trainer_for(roomy, tools=[add], rewards=[Swift(), verl, open_rlhf]) as trainer:
        group, _ = play(trainer, [[call("add", a=5, b=7), "done"], ["done"]])
    assert [list(each.reward_values.values()) for each in group.trajectories] == [[1, 1, 1], [0, 0, 0]]


def test_a_batched_reward_sees_its_group_and_one_bad_reply_fails_alone():
    def majority(completions):
        numbers = [int(text) for text in completions]
        return [numbers.count(number) / len(numbers) for number in numbers]

    with graders(majority) as pool:
        groups = pool.grade_groups([list(map(sample, texts)) for texts in ("1121", "11x12")])
    assert [[own["majority"].value for own in group] for group in groups] == [
        [0.75, 0.75, 0.25, 0.75],
        [0.75, 0.75, None, 0.75, 0.25],
    ]


def test_easy_r1s_forms_load():
    def batch(predicts, ground_truths, format_weight=0.1):
        return [
            {"overall": float(a == b), "format": format_weight} for a, b in zip(predicts, ground_truths, strict=True)
        ]

    def single(predict, ground_truth):
        return batch([predict], [ground_truth])[0]

    def inputs(reward_inputs):
        return [single(each["response"], each["ground_truth"]) for each in reward_inputs]

    with graders([batch, single, inputs]) as pool:
        right, wrong = grade(pool, [sample("4", "4"), sample("5", "4")])
    assert set(values(right).values()) == {1} and set(values(wrong).values()) == {0}
    assert all(score.extras == {"format": 0.1} for score in right.values())


def test_a_reward_that_reads_the_trainers_state_is_refused():
    def curriculum(completions, **kwargs):
        return [float(kwargs.get("trainer_state") is not None)] * len(completions)

    with graders(curriculum) as pool, pytest.raises(InputError, match="trainer_state"):
        pool.check([sample("a").example])
