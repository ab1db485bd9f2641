"""Distillation against plain transformers: each divergence, hints, given replies, rewards, and what is refused."""

import math
import shutil
from dataclasses import replace

import pytest
import torch
from servers import stand_in
from tiny import (
    CHARACTERS,
    END,
    assert_same_metrics,
    assert_same_tensors,
    favour,
    load_plain,
    make_tokenizer,
    plain_gradients,
    rows_for,
    save_model,
    settings_for,
    take_step,
    trainer_for,
)
from torch.nn.functional import kl_div
from transformers import GenerationConfig

import surefoot
from surefoot import InputError
from surefoot.groups import trajectories_of
from surefoot.jobs.export import export

pytestmark = pytest.mark.usefixtures("shared_graders")

TOKENS = len(make_tokenizer())
ROWS = [row | {"note": row["completion"][:5]} for row in rows_for("sft", 6)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Another family, width and number of embedding rows."""
    return save_model(tmp_path_factory.mktemp("teacher"), "qwen3", hidden_size=32, vocab_size=72)


def distilling(student, teacher, **changes):
    return trainer_for(student, "distill", **{"teacher": teacher, "data": ROWS, "rewards": []} | changes)


def distributions(model, groups, temperature=1.0):
    """[loss tokens, vocab], with each sequence alone."""
    rows = []
    for group in groups:
        for trajectory in group.trajectories:
            ids = torch.tensor([[*group.prompt, *trajectory.tokens]])
            rows.append(model(ids).logits[0, len(group.prompt) - 1 : -1, :TOKENS][trajectory.loss_mask])
    return (torch.cat(rows) / temperature).log_softmax(1)


def plain_divergence(student, teacher, kind="reverse"):
    def kl(first, second):
        return kl_div(second, first, log_target=True, reduction="batchmean")

    teacher = teacher.detach()
    mean = torch.logaddexp(student, teacher) - math.log(2)
    both = (kl(student, mean) + kl(teacher, mean)) / 2
    return {"reverse": kl(student, teacher), "forward": kl(teacher, student), "js": both}[kind]


def with_hints(groups):
    tokenizer = make_tokenizer()
    hinted = []
    for group in groups:
        row = group.example.row
        turns = [{"role": "user", "content": f"{row['prompt']}\n\n{row['note']}"}]
        hinted.append(replace(group, prompt=tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids))
    return hinted


@pytest.mark.parametrize(
    ("kind", "sampled", "hint", "budget"),
    [
        ("reverse", 1, None, 999),
        ("reverse", 0.5, "note", 40),
        ("forward", 1, "note", 40),
        ("forward", 0, None, 40),
        ("js", 0.5, None, 999),
        ("js", 0, "note", 999),
    ],
)
def test_by_the_whole_distribution(kind, sampled, hint, budget, llama, teacher):
    temperature = 0.7 if sampled else 1.0
    settings = {"distill": {"divergence": kind, "sampled": sampled, "hint": hint}, "rollout.temperature": temperature}
    with distilling(llama, teacher, batch={"tokens": budget, "prompts": 6}, **settings) as trainer:
        metrics, _, gradients = take_step(trainer)
        groups = trainer.current_data.groups
    assert sum(len(group.trajectories) == 4 for group in groups) == 6 * sampled and len(groups) == 6
    plain = load_plain(llama)
    taught = distributions(load_plain(teacher), with_hints(groups) if hint else groups, temperature)
    loss = plain_divergence(distributions(plain, groups, temperature), taught, kind)
    loss.backward()
    assert (metrics["loss"], metrics["teacher_kl"]) == pytest.approx((loss.item(), loss.item()), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("by", ["token", "distribution"])
@pytest.mark.parametrize("student", ["llama", "bloom"])
def test_it_is_added_to_rewards(by, student, models, teacher):
    student = models(student)
    settings = {"teacher": teacher, "data": ROWS, "distill": {"by": by, "weight": 0.3, "hint": "note"}}
    with trainer_for(student, "grpo", batch={"tokens": 40}, **settings) as trainer:
        metrics, groups, gradients = take_step(trainer)
    advantages = []
    for group in groups:
        rewards = torch.tensor([each.reward for each in group.trajectories])
        lengths = torch.tensor([len(each.tokens) for each in group.trajectories])
        advantages.append(((rewards - rewards.mean()) / (rewards.std() + 1e-6)).repeat_interleave(lengths))
    plain = load_plain(student)
    own = distributions(plain, groups)
    taught = distributions(load_plain(teacher), with_hints(groups)).detach()
    targets = torch.tensor([[token] for each in trajectories_of(groups) for token in each.tokens], dtype=torch.long)
    logprobs = own.gather(1, targets)[:, 0]
    divergence = plain_divergence(own, taught)
    loss = -(torch.cat(advantages) * logprobs).mean() + 0.3 * divergence
    if by == "token":
        log_ratios = logprobs.detach() - taught.gather(1, targets)[:, 0]
        divergence = log_ratios.mean()
        loss = -((torch.cat(advantages) - 0.3 * log_ratios) * logprobs).mean()
    loss.backward()
    assert metrics["teacher_kl"] == pytest.approx(divergence.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)


def test_its_own_teacher_is_the_student_as_it_is_now(llama):
    with distilling(llama, "self", distill={"hint": "note"}, optim={"lr": 1e-2}) as trainer:
        take_step(trainer)
        plain = load_plain(llama)
        plain.load_state_dict(trainer.policy.backbone.lm.state_dict())
        _, groups, gradients = take_step(trainer, 2)
    plain_divergence(distributions(plain, groups), distributions(plain, with_hints(groups))).backward()
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "changes",
    [
        {"distill.by": "token", "batch.updates": 2, "rollout.top_p": 0.9},
        {"distill.divergence": "js", "distill.sampled": 0.5},
        {"distill.divergence": "forward", "distill.sampled": 0},
        {"lora.rank": 2},
    ],
)
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_teacher_that_equals_the_student_gives_no_gradient(is_copy, changes, precision, llama, tmp_path):
    teacher = shutil.copytree(llama, tmp_path / "copy") if is_copy else llama
    with distilling(llama, teacher, precision=precision, batch={"tokens": 64, "prompts": 6}, **changes) as trainer:
        for step in (1, 2):
            metrics, _, gradients = take_step(trainer, step)
            assert (metrics["grad_norm"], metrics["teacher_kl"]) == (0, 0)
            assert gradients and not any(gradient.any() for gradient in gradients.values())


def test_a_teacher_with_other_weights_is_never_taken_for_the_student(llama, tmp_path):
    def nudge(model):
        model.model.layers[0].mlp.up_proj.weight[17] += 0.1

    for rank in (0, 2):
        with distilling(llama, save_model(tmp_path, edit=nudge), lora={"rank": rank}) as trainer:
            assert take_step(trainer)[0]["grad_norm"] > 1e-4
    with distilling(llama, save_model(tmp_path, rope_theta=2.0)) as trainer:
        assert take_step(trainer)[0]["grad_norm"] > 1e-4


@pytest.mark.parametrize("changes", [{"by": "token"}, {"sampled": 0.5}, {"sampled": 0}])
def test_it_learns_without_a_reward_and_resumes_exactly(changes, llama, tmp_path):
    teacher = save_model(tmp_path / "teacher", edit=favour(8, 0.8))
    settings = settings_for(llama, "distill", teacher=teacher, data=ROWS, rewards=[], distill=changes)
    settings = settings | {"eval": {"data": rows_for("sft", 4, seed=1)}, "optim": {"lr": 2e-2}, "batch": {"prompts": 4}}
    unbroken = surefoot.train(**settings, steps=8, output=tmp_path / "unbroken")
    for steps in (3, 8):
        resumed = surefoot.train(**settings, steps=steps, output=tmp_path / "resumed")
    assert_same_metrics(resumed.metrics, unbroken.metrics)
    before, after = unbroken.evaluations
    assert after["teacher_kl"] < 0.6 * before["teacher_kl"] and after["score"] == -after["teacher_kl"]
    again = surefoot.evaluate(unbroken.path / "config.yaml", model=unbroken, output=tmp_path / "again")
    assert (again["teacher_kl"], again["score"]) == pytest.approx((after["teacher_kl"], after["score"]), abs=1e-5)
    with pytest.raises(InputError, match="the teacher"):
        surefoot.train(**settings | {"teacher": llama}, steps=8, output=tmp_path / "resumed")


def test_a_server_teaches_as_the_model_itself_does(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("surefoot.sampling.vllm.teacher.RETRY_SECONDS", (0, 0))
    plain = save_model(tmp_path / "teacher", "qwen3", hidden_size=32)
    settings = {"distill": {"by": "token", "hint": "note"}, "eval": {"data": ROWS}}
    with distilling(llama, plain, **settings) as trainer:
        expected, _, expected_gradients = take_step(trainer)
    with stand_in(plain) as (server, _), distilling(llama, f"{server.url}/v1/", **settings) as trainer:
        server.faults["statuses"] = [503, 429]
        metrics, _, gradients = take_step(trainer)
        assert trainer.evaluator.run()["data"].metrics["teacher_kl"] > 0
        server.faults["engine dead"] = True
        with pytest.raises(surefoot.RunError, match=r"The teacher at .* the same command resumes"):
            take_step(trainer, 2)
    assert metrics["teacher_kl"] == pytest.approx(expected["teacher_kl"], abs=1e-5)
    assert_same_tensors(gradients, expected_gradients, 1e-5)


EOS = 2


@pytest.fixture(scope="module")
def base_and_instruct(tmp_path_factory):
    """The base has no template and ends with `</s>`. The other is the same model, but ends with `<|end|>`."""

    def exchange_ends(model):
        favour(EOS, 0.6)(model)
        model.lm_head.weight[[EOS, END]] = model.lm_head.weight[[END, EOS]]

    base = save_model(tmp_path_factory.mktemp("base"), tokenizer=make_tokenizer(None), edit=favour(EOS, 0.6))
    return base, save_model(tmp_path_factory.mktemp("instruct"), edit=exchange_ends, eos_token_id=END)


@pytest.mark.parametrize(
    "changes", [{}, {"by": "token"}, {"divergence": "js", "sampled": 0.5}, {"divergence": "forward", "sampled": 0}]
)
def test_a_teacher_that_only_ends_with_another_token_teaches_nothing(changes, base_and_instruct):
    with distilling(*base_and_instruct, distill=changes, batch={"prompts": 6}) as trainer:
        metrics, _, _ = take_step(trainer)
    assert abs(metrics["teacher_kl"]) < 1e-6 and metrics["grad_norm"] < 1e-5


def test_ending_is_one_event_on_both_sides(base_and_instruct, tmp_path):
    def with_one_end(logprobs):
        others = [token for token in range(TOKENS) if token not in (EOS, END)]
        return torch.cat([logprobs[:, [EOS, END]].logsumexp(1, keepdim=True), logprobs[:, others]], 1)

    base, _ = base_and_instruct
    teacher = save_model(tmp_path, "qwen3", hidden_size=32, eos_token_id=END)
    with distilling(base, teacher) as trainer:
        metrics, groups, gradients = take_step(trainer)
    plain = load_plain(base)
    loss = plain_divergence(*(with_one_end(distributions(model, groups)) for model in (plain, load_plain(teacher))))
    loss.backward()
    assert metrics["teacher_kl"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_tensors(gradients, plain_gradients(plain), 1e-5)


def test_a_server_that_ends_with_another_token(base_and_instruct):
    def answer(route, body):
        if route != "/tokenize":
            return type(server).answer(server, route, body)
        return {"tokens": make_tokenizer().apply_chat_template(body["messages"]).input_ids}

    base, instruct = base_and_instruct
    with stand_in(instruct) as (server, _):
        server.answer = answer
        with distilling(base, server.url, eval={"data": ROWS}) as trainer:
            held_out = trainer.evaluator.run()["data"].metrics
            metrics, groups, _ = take_step(trainer)
    assert any(each.tokens[-1] == EOS for each in trajectories_of(groups))
    assert abs(metrics["teacher_kl"]) < 1e-6 and abs(held_out["teacher_kl"]) < 1e-6


def test_the_student_is_saved_with_the_teachers_end_token(base_and_instruct, tmp_path):
    base, instruct = base_and_instruct
    settings = settings_for(base, "distill", teacher=instruct, rewards=[], steps=1)
    run = surefoot.train(**settings, output=tmp_path / "run")
    export(run.path, tmp_path / "exported", merge=False)
    for folder in (run.final, tmp_path / "exported"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [EOS, END]


def test_rows_that_no_reward_applies_to_still_learn_from_the_teacher(llama, teacher):
    rows = [{"prompt": "c", "data_source": "graded"}, {"prompt": "d", "data_source": "other"}]
    rewards = [{"name": "toy_rewards:scrambled", "sources": ["graded"]}]
    with distilling(llama, teacher, data=rows, rewards=rewards) as trainer:
        metrics, _, _ = take_step(trainer)
    assert metrics["completions"] == 8 and "source/other" not in metrics


def test_another_vocabulary_is_refused_with_the_first_token_that_differs(llama, tmp_path):
    other = save_model(tmp_path / "other", tokenizer=make_tokenizer(characters=CHARACTERS.replace("de", "ed")))
    with stand_in(other) as (server, _):
        for teacher in (other, server.url):
            with pytest.raises(InputError, match="differs is 11: 'e' for the teacher, and 'd' for the student"):
                surefoot.train(**settings_for(llama, "distill", teacher=teacher), output=tmp_path / "run")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["Z"])
    larger = save_model(tmp_path / "larger", tokenizer=tokenizer, vocab_size=72)
    with pytest.raises(InputError, match=f"differs is {TOKENS}: 'Z' for the teacher, and missing"):
        surefoot.train(**settings_for(llama, "distill", teacher=larger), output=tmp_path / "run")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": None}, "needs a `teacher`"),
        ({"teacher": "self"}, "knows no more than the student"),
        ({"algorithm": "sft", "rewards": []}, "would ignore `teacher`"),
        ({"distill.hint": "absent"}, "nothing in the column 'absent'"),
        ({"distill.sampled": 0.01}, "no mix"),
        ({"distill.sampled": 0.5}, "no reply to learn from|completion"),
        ({"distill": {"by": "token", "divergence": "js"}}, "needs the whole distribution"),
        ({"teacher": "http://127.0.0.1:1", "distill.by": "distribution"}, "single tokens"),
        ({"teacher": "http://127.0.0.1:1", "rollout.temperature": 0.5}, "temperature 1"),
        ({"teacher": "<short>"}, "reads up to 20 tokens.*limits.tokens=20"),
    ],
)
def test_what_cannot_work_is_refused(changes, message, llama, teacher, tmp_path):
    if changes.get("teacher") == "<short>":
        changes = {"teacher": save_model(tmp_path / "short", max_position_embeddings=20)}
    with pytest.raises(InputError, match=message):
        surefoot.train(**settings_for(llama, **{"algorithm": "distill", "teacher": teacher} | changes), output=tmp_path)
