"""Tools and environments."""

import os
import random
import time
from statistics import fmean

import numpy as np
import pytest
import torch
from real_templates import real_tokenizer
from scripted_turns import call, play
from tiny import END, favour, load_plain, plain_logprobs, save_model, settings_for, tokens_of, trainer_for

import surefoot
from surefoot.reporting.metrics import rollout_metrics
from surefoot.rollout.runner import RolloutRequest
from surefoot.rollout.tools import describe_tools
from surefoot.sampling.base import Generation

pytestmark = pytest.mark.usefixtures("shared_graders")


def make_tools():
    """Local functions travel by value, so that the tool processes need not import this file."""

    def add(a: int, b: int = 1) -> int:
        """Adds."""
        return a + b

    def misbehave(how: str):
        return {"sleep": lambda: time.sleep(60), "die": lambda: os._exit(3), "talk": lambda: "c<|end|>" * 999}[how]()

    return [add, misbehave, "python"]


def test_whatever_goes_wrong_with_a_call_is_an_observation(roomy):
    cases = {
        call("add", a=2, b="3"): "5",
        call("add", a="x"): "Error: a: Input should be a valid integer",
        call("subtract"): "Error: there is no tool 'subtract'",
        "<tool_call>{add</tool_call>": "Error: the tool call is not valid",
        call("misbehave", how="else"): "Error: KeyError: 'else'",
        call("misbehave", how="sleep"): "Error: no result in 3 s",
        call("misbehave", how="die"): "process died",
        call("misbehave", how="talk"): "c<|end|>c",
        call("python", code="print(6*7)"): "42\n",
        call("python", code="1/0"): "Error: ZeroDivisionError",
    }
    with trainer_for(roomy, tools=make_tools(), turns={"timeout": 3, "observation_tokens": 100}) as trainer:
        group, _ = play(trainer, [[text, "done"] for text in cases])
    for completion, expected in zip(group.trajectories, cases.values(), strict=True):
        assert expected in completion.turns[1]["content"] and len(completion.turns[1]["content"]) < 120
        assert (completion.text, completion.stop, (completion.tokens == END).sum()) == ("done", "end", 3)
    assert rollout_metrics([group])["tool_failures"] == 2


def test_earlier_turns_keep_their_ids_and_only_the_models_are_trained(roomy):
    first = "ab" + call("add", a=2) + call("add", a=7)  # The tokenizer would make one token of "ab".
    with trainer_for(
        roomy, tools=make_tools()[:1], data=[{"prompt": "q"}], rewards=lambda turns: len(turns)
    ) as trainer:
        group, (_, second) = play(trainer, [[first, "3"]])
    (completion,), decode = group.trajectories, trainer.inputs.tokenizer.decode
    assert second == [*group.prompt, *completion.tokens[:-2]] and completion.tokens[:2].tolist() == [8, 9]
    assert decode(completion.tokens[completion.loss_mask]) == f"{first}<|end|>3<|end|>"
    responses = "".join(f"<|user|><tool_response>\n{result}\n</tool_response><|end|>\n" for result in (3, 8))
    assert decode(completion.tokens[~completion.loss_mask]) == f"\n{responses}<|assistant|>"
    assert '"name": "add"' in decode(group.prompt) and completion.reward == 4


@pytest.mark.parametrize(("changes", "limit", "turns"), [({"turns.most": 2}, 2000, 3), ({}, 80, 1)])
def test_limits_on_turns_and_tokens(roomy, changes, limit, turns):
    with trainer_for(roomy, tools=make_tools()[:1], **changes) as trainer:
        (completion,) = play(trainer, [[call("add", a=1)] * 9], limit)[0].trajectories
    assert completion.stop == "length" and len(completion.turns or [0]) == turns and completion.loss_mask[-1]


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("brief"), edit=favour(END, 0.7))


def test_sampled_episodes_have_the_log_probs_of_the_whole_sequence(brief):
    results = []
    for engine in ("native", "transformers"):
        with trainer_for(
            brief, rows=2, environment="toy_rewards:Nagging", rewards=[], rollout={"engine": engine, "max_tokens": 40}
        ) as trainer:
            metrics, groups = trainer.step(1)
        results.append(tokens_of(groups))
    completions = [each for group in groups for each in group.trajectories]
    sampled = np.concatenate([each.columns["sampler"] for each in completions])
    decode = trainer.inputs.tokenizer.decode
    np.testing.assert_allclose(sampled, torch.cat(plain_logprobs(load_plain(brief), groups)).detach(), atol=1e-4)
    assert results[0] == results[1] and metrics["logprob_gap"] < 1e-5 and metrics["turns"] > 2
    assert all(each.reward == decode(each.tokens[each.loss_mask]).count("a") for each in completions)
    assert all(group.example.prompt[-1]["content"][-1].isdigit() for group in groups)


def test_a_later_turn_prefills_only_its_new_tokens(brief):
    changes = {"environment": "toy_rewards:Nagging", "rewards": [], "rollout": {"samples": 1, "max_tokens": 40}}
    with trainer_for(brief, rows=1, **changes, **{"advantage.baseline": "none", "advantage.scale": "none"}) as trainer:
        metrics, (group,) = trainer.step(1)
    (episode,) = group.trajectories
    later_turns = len(episode.turns) // 2
    observed = (~episode.loss_mask).sum()
    # A turn's last token is drawn and not fed, so the next turn reads that too.
    assert later_turns > 1 and metrics["tokens_prefilled"] == len(group.prompt) + observed + later_turns


def test_an_environments_reward_is_learned(brief, tmp_path):
    changes = {
        "environment": "toy_rewards:Nagging",
        "rewards": [],
        "rollout": {"samples": 8, "max_tokens": 24},
        "optim.lr": 1e-2,
    }
    rewards = [
        line["reward"]
        for line in surefoot.train(**settings_for(brief, rows=4, steps=14, output=tmp_path, **changes)).metrics
    ]
    assert rewards[0] < 1 and fmean(rewards[-3:]) > 3


def test_an_environment_that_fails_fails_only_its_episode(roomy):
    class Fragile:
        def reset(self, row):
            pass

        def step(self, reply):
            return "", 1 / int(reply), True

    with trainer_for(roomy, environment=Fragile, rewards=[]) as trainer:
        fine, broken = play(trainer, [["2"], ["0"]])[0].trajectories
    assert (fine.reward, broken.reward) == (0.5, 0) and "ZeroDivisionError" in broken.scores["environment"].detail


def test_schemas_come_from_the_signature():
    properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "Adds.", "parameters": parameters}
    assert describe_tools(make_tools()[:1]).schemas == [{"type": "function", "function": function}]


def test_each_call_of_a_turn_has_its_own_seed(roomy):
    def roll():
        return random.random()

    with trainer_for(roomy, tools=[roll]) as trainer:
        (completion,) = play(trainer, [[call("roll") * 3, "done"]])[0].trajectories
    assert len({turn["content"] for turn in completion.turns if turn["role"] == "tool"}) == 3


@pytest.mark.parametrize(
    ("opening", "shown"), [("go", "go"), (("go", {"seed": 1}), "go"), ({"at": [0]}, '{"at": [0]}'), (0, "0")]
)
def test_async_environments_and_what_reset_may_return(roomy, opening, shown):
    class Remote:
        async def reset(self, row):
            return opening

        async def step(self, reply):
            return "", 0.5, True

    with trainer_for(roomy, environment=Remote, rewards=[], data=[{"prompt": "q"}]) as trainer:
        group, _ = play(trainer, [["c"]])
    assert group.example.prompt[-1]["content"] == f"q\n\n{shown}" and group.trajectories[0].reward == 0.5


@pytest.mark.parametrize("opening", [("go", 0.0, False), object()])
def test_a_reset_that_returns_no_observation_is_refused(roomy, opening):
    class Odd:
        def reset(self, row):
            return opening

        def step(self, reply):
            return "", 0.5, True

    with trainer_for(roomy, environment=Odd, rewards=[]) as trainer, pytest.raises(surefoot.InputError, match="reset"):
        play(trainer, [["c"]])


def scripted(trainer, turns):
    """One episode whose turns are given with their stop tokens."""
    template = trainer.inputs.encoder.template
    waiting = list(turns)

    async def generate(prompt, params, images):
        tokens = np.array(template.tokens(waiting.pop(0)))
        reason = "stop_token" if tokens[-1] in trainer.rollouts.engine.stop_rules.token_ids else "length"
        return Generation(tokens, np.zeros(len(tokens)), reason)

    trainer.rollouts.engine.generate = generate
    (group,) = trainer.rollouts.run(trainer.policy, RolloutRequest({0: trainer.inputs.train[0].groups[0]}, 1, 2000))
    return group


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gptoss", "gemma4", "mistral_medium_3_5", "lfm2_2_5"])
def test_an_episode_of_two_calls_is_the_templates_own_text(public_data, tmp_path, name):
    tokenizer = real_tokenizer(public_data, name)
    model = save_model(tmp_path, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=6000)
    messages = [{"role": "user", "content": "q"}]
    for number in (1, 2):
        function = {"name": "add", "arguments": {"a": number}}
        calls = [{"id": f"call0000{number}", "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages.append({"role": "tool", "content": str(number + 1), "tool_call_id": calls[0]["id"]})
    messages.append({"role": "assistant", "content": "3"})
    tools = describe_tools(make_tools()[:1]).schemas
    rows = [{"prompt": "q", "answer": "3"}]
    with trainer_for(model, tools=make_tools()[:1], data=rows, rewards="exact") as trainer:
        writer = trainer.inputs.encoder.template.writer
        group = scripted(trainer, [writer.turn(messages[:at], messages[at], tools)[1] for at in (1, 3, 5)])
    (completion,) = group.trajectories
    text = tokenizer.decode([*group.prompt, *completion.tokens])
    expected = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert completion.reward == 1 and text.removesuffix("<|user|>") == expected.removesuffix("\n")


@pytest.mark.parametrize(
    ("name", "turn", "between"),
    [
        ("glm4moe", "c<|user|>", "\n1?<|assistant|>"),
        (
            "gptoss",
            "<|channel|>final<|message|>c<|return|>",
            "<|end|><|start|>user<|message|>1?<|end|><|start|>assistant",
        ),
        ("olmo3_instruct", "c<|im_end|>", "\n<|im_start|>user\n1?<|im_end|>\n<|im_start|>assistant\n"),
        ("olmo3_instruct", "c</s>", "<|im_end|>\n<|im_start|>user\n1?<|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_an_observation_stands_between_the_templates_own_tokens(public_data, tmp_path, name, turn, between):
    tokenizer = real_tokenizer(public_data, name)
    model = save_model(tmp_path, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=6000)
    with trainer_for(model, environment="toy_rewards:Nagging", rewards=[], turns={"most": 2}) as trainer:
        (completion,) = scripted(trainer, [turn, turn]).trajectories
    assert tokenizer.decode(completion.tokens[~completion.loss_mask]) == between
    if name == "gptoss":  # Its history has <|end|> in place of the stop token, which is trained all the same.
        texts = [tokenizer.decode(completion.tokens[path]) for path in completion.paths()]
        assert texts == [turn, turn.removesuffix("<|return|>") + between + turn]


@pytest.mark.parametrize(
    ("name", "turn", "scores"),
    [
        ("deepseek_r1_distill", "so 4\n</think>\n\n<answer>4</answer><｜end▁of▁sentence｜>", [1, 1, 1]),
        ("deepseek_r1_distill", "It is \\boxed{4}", [0, 0, 0]),
        ("qwen3", "<think>\nIt is 4", [0, 0, 0]),
        ("qwen3_5_nothink", "4<|im_end|>", [1, 1, 0]),
        ("mistral_medium_3_5", "[THINK]5?[/THINK]<answer>4</answer></s>", [1, 1, 1]),
        ("gemma4", "<|channel>thought\n5?\n<channel|>4<turn|>", [1, 1, 0]),
        ("gptoss", "<|channel|>analysis<|message|>It is 4", [0, 0, 0]),
        (
            "gptoss",
            "<|channel|>analysis<|message|>5?<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
            [1, 1, 0],
        ),
    ],
)
def test_rewards_see_the_reply_as_the_template_parses_it(public_data, tmp_path, name, turn, scores):
    tokenizer = real_tokenizer(public_data, name)
    model = save_model(tmp_path, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=6000)
    rewards = ["math", "exact", "format", lambda reply: len(reply.answer)]
    with trainer_for(model, data=[{"prompt": "q", "answer": "4"}], rewards=rewards) as trainer:
        (completion,) = scripted(trainer, [turn]).trajectories
    assert [score.value for score in completion.scores.values()] == [*scores, len(completion.reply.answer)]


def test_a_prefilled_reply_is_continued_and_graded_whole(roomy):
    prompt = [{"role": "user", "content": "q"}, {"role": "assistant", "content": '{"fruit": "'}]
    with trainer_for(roomy, data=[{"prompt": prompt, "answer": '{"fruit": "plum"}'}], rewards="exact") as trainer:
        group = scripted(trainer, ['plum"}<|end|>'])
    assert trainer.inputs.tokenizer.decode(group.prompt) == '<|user|>q<|end|>\n<|assistant|>{"fruit": "'
    assert group.trajectories[0].reward == 1
