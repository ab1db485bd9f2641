"""Under LoRA, a token whose row the head cannot tell from others is trained, as those of `add_tokens` are."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from tiny import END, assert_same_metrics, load_plain, make_tokenizer, save_model, settings_for, trainer_for
from transformers import AutoModelForSequenceClassification

import surefoot
from surefoot import InputError
from surefoot.jobs.export import export
from surefoot.models.lora.own_weights import base_rows

ROWS = [{"prompt": "cd", "completion": "e"}, {"prompt": "fg", "completion": "h"}]
LORA = {"lora.rank": 4, "optim.lr": 0.03}


def with_twins(model):
    head = model.get_output_embeddings().weight
    head[30:50] = head[END] + 1e-3 * torch.randn(20, head.shape[1])


@pytest.fixture(scope="module", params=["llama", "qwen3"], ids=["untied", "tied"])
def base(request, tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("twins"), request.param, edit=with_twins)


def chance_to_end(model):
    ids = make_tokenizer().encode("<|user|>cd<|end|>\n<|assistant|>e")
    return model(torch.tensor([ids])).logits[0, -1].softmax(0)[END].item()


def trained_rows(model, algorithm="sft", **changes):
    with trainer_for(model, algorithm, **LORA | changes) as trainer:
        return bool(base_rows(trainer.policy.backbone.lm))


def test_the_end_is_learned_and_plain_peft_has_it(base, tmp_path):
    settings = settings_for(base, "sft", data=ROWS, **LORA)
    for steps in (10, 40):
        run = surefoot.train(**settings, steps=steps, output=tmp_path / "run")
    assert_same_metrics(run.metrics, surefoot.train(**settings, steps=40, output=tmp_path / "unbroken").metrics)
    export(run.path, tmp_path / "merged", merge=True)
    chance = chance_to_end(AutoPeftModelForCausalLM.from_pretrained(run.final))
    merged = load_plain(tmp_path / "merged")
    assert chance > 0.9 and chance_to_end(merged) == pytest.approx(chance, abs=1e-4)
    assert (merged.lm_head.weight != load_plain(base).lm_head.weight).any(1).nonzero().tolist() == [[END]]
    with trainer_for(str(run.final), "sft", data=ROWS, **LORA) as later_stage:
        assert later_stage.step(1)[0]["loss"] == pytest.approx(run.metrics[-1]["loss"], abs=0.01)


@pytest.mark.parametrize("rank", [4, 0])
def test_the_later_stages_take_such_an_adapter(base, rank, tmp_path):
    def train(model, algorithm, **changes):
        settings = settings_for(str(model), algorithm, steps=2, **LORA | changes)
        return surefoot.train(**settings, output=tmp_path / algorithm).final

    sft = train(base, "sft")
    reward = train(sft, "reward", **{"lora.rank": rank})
    train(sft, "ppo", rewards=str(reward), **{"lora.rank": rank})
    train(sft, "dpo", **{"lora.rank": rank})
    export(reward, tmp_path / "merged", merge=True)
    tokens = torch.tensor([[4, 10, END, 5, 11, END, 9]])
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    if rank:
        adapted = AutoPeftModelForSequenceClassification.from_pretrained(reward, num_labels=1)
        torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)


def test_no_row_is_trained_where_none_is_needed(base, llama):
    assert trained_rows(base, "dpo") and trained_rows(base, "kto")
    assert not trained_rows(llama) and not trained_rows(base, "reward")
    assert not trained_rows(base, "grpo")  # Its samples can end with `</s>`.
    assert not trained_rows(base, **{"lora.targets": ["all-linear", "lm_head"]})
    assert not trained_rows(base, **{"lora.modules_to_save": ["lm_head"]})
    with pytest.raises(InputError, match=r"cannot tell <\|end\|> from other tokens.* add lm_head"):
        trained_rows(base, **{"lora.targets": ["embed_tokens"]})


def test_it_is_trained_on_samples_if_the_model_has_no_other_end(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.eos_token = "<|end|>"
    with trainer_for(save_model(tmp_path, tokenizer=tokenizer, edit=with_twins), **LORA) as trainer:
        trainer.step(1)
        assert base_rows(trainer.policy.backbone.lm) and trainer.step(2)[0]["logprob_gap"] < 1e-5


def test_any_special_token_of_the_replies_is_trained(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>"])

    def untrained(model):
        model.lm_head.weight[64:] = 0

    model = save_model(tmp_path / "base", tokenizer=tokenizer, edit=untrained, vocab_size=70)
    assert not trained_rows(model)
    settings = settings_for(model, "sft", data=[{"prompt": "c", "completion": "<think>d"}], steps=1, **LORA)
    config = json.loads((surefoot.train(**settings, output=tmp_path / "run").final / "adapter_config.json").read_text())
    assert config["trainable_token_indices"]["lm_head"] == [64]
