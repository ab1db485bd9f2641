import json
from functools import partial

import numpy as np
import original_layouts as original
import pytest
import torch
from tiny import first_input, load_plain, settings_for, trainer_for
from tiny_vlm import noise, skip_unless_available

import surefoot
from surefoot.models.spec import resolve_model

CHAT = [
    {"role": role, "content": text} for role, text in [("user", "你好"), ("assistant", "the people"), ("user", "a")]
]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.mark.parametrize(
    "make",
    [
        partial(original.baichuan, second=False),
        partial(original.baichuan, second=True),
        partial(original.chatglm, generation=2, ratio=1),
        partial(original.chatglm, generation=2, ratio=16),
        partial(original.chatglm, generation=3, ratio=50),
    ],
)
def test_text_models_equal_their_original_forward_pass(tmp_path, make):
    forward, pieces = make(tmp_path), original.save_pieces(tmp_path, dummy_prefix=make.func is original.chatglm)
    (tmp_path / "own.py").write_text("raise SystemExit('never run')")
    run = surefoot.train(**settings_for(tmp_path, optim={"lr": 0}, rows=2, output=tmp_path / "run"))
    ids = torch.randint(330, (20,))
    torch.testing.assert_close(load_plain(run.final)(ids[None]).logits[0], forward(ids), atol=1e-4, rtol=0)
    tokenizer, rng = resolve_model(str(run.path)).load_tokenizer(), np.random.default_rng(0)
    for text in [*original.TEXTS, *("".join(rng.choice(list("the poli\n你🙂1"), 30)) for _ in range(50))]:
        assert tokenizer.encode(text, add_special_tokens=False) == pieces.encode(text)
        assert tokenizer.decode(pieces.encode(text)) == text


def test_chat_prompts_have_the_original_ids(tmp_path):
    def prompt(name, make, dummy_prefix, generation_config=None):
        (folder := tmp_path / name).mkdir()
        make(folder)
        (folder / "generation_config.json").write_text(json.dumps(generation_config or {}))
        encode = original.save_pieces(folder, dummy_prefix).encode
        with trainer_for(folder, data=[{"prompt": CHAT}]) as trainer:
            return trainer.inputs.train[0].groups[0].prompt.tolist(), encode

    got, encode = prompt("2", partial(original.chatglm, generation=2, ratio=1), True)
    assert got == [331, 333, *encode("[Round 1]\n\n问：你好\n\n答：the people\n\n[Round 2]\n\n问：a\n\n答：")]
    got, encode = prompt("3", partial(original.chatglm, generation=3, ratio=1), True)
    turns = [[{"user": 336, "assistant": 337}[m["role"]], *encode("\n"), *encode(m["content"])] for m in CHAT]
    assert got == [331, 333, *turns[0], *turns[1], *turns[2], 337]
    got, encode = prompt(
        "b", partial(original.baichuan, second=True), False, {"user_token_id": 3, "assistant_token_id": 4}
    )
    assert got == [3, *encode("你好"), 4, *encode("the people"), 3, *encode("a"), 4]


def test_the_original_ovis2_takes_text_only_also_once_it_is_trained(tmp_path):
    skip_unless_available("ovis2")
    (tmp_path / "base").mkdir()
    original.ovis2(tmp_path / "base")
    run = surefoot.train(**settings_for(str(tmp_path / "base"), "sft", steps=1), output=tmp_path / "run")
    row = {"prompt": "c", "image": noise(0, 16, 16), "completion": "d"}
    for model in (tmp_path / "base", run.final):
        with pytest.raises(surefoot.InputError, match=r"original Ovis2 checkpoint.* It takes text only"):
            surefoot.train(**settings_for(str(model), "sft", data=[row]), output=tmp_path / "refused")


@pytest.mark.parametrize("family", ["ovis2", "ovis2_5"])
def test_ovis_equals_its_original_forward_pass(tmp_path, family, monkeypatch):
    skip_unless_available(family)
    monkeypatch.setattr("surefoot.jobs.loading.continued_run", lambda config: True)  # Only then has Ovis2 images.
    llm, see = getattr(original, family)(tmp_path)
    image = noise(0, 16, 16) if family == "ovis2" else noise(0, 24, 16)
    pixels = torch.tensor(np.array(image)).permute(2, 0, 1) / 127.5 - 1
    options = {"do_resize": False, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    row = {"prompt": "c<image>d", "image": image, "completion": "efg"}
    with trainer_for(tmp_path, "sft", data=[row], images={"processor": options}) as trainer:
        (group,), backbone = trainer.inputs.train[0].groups, trainer.policy.backbone
        batch = first_input(trainer, [group])
        fed, loss = backbone.embed(batch.tokens, batch.positions, batch.images).inputs, trainer.step(1)[0]["loss"]
    (picture,), tail = group.images, group.trajectories[0].tokens
    embeddings = llm.get_input_embeddings()(torch.tensor([*group.prompt, *tail[:-1]])).detach()
    # One of the differences for which a new run refuses them.
    seen = see(pixels, unit_patches=True) if family == "ovis2" else see(pixels)
    embeddings[picture.start : picture.start + len(picture.tokens)] = seen
    torch.testing.assert_close(fed, embeddings, atol=1e-4, rtol=0)
    logits = llm(inputs_embeds=embeddings[None]).logits[0, -len(tail) :]
    assert loss == pytest.approx(torch.nn.functional.cross_entropy(logits, torch.tensor(tail).long()).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "baichuan", "hidden_size": 5120, "model_max_length": 4096}, "ALiBi"),
        ({"model_type": "chatglm", "position_encoding_2d": True}, "two-dimensional positions"),
        ({"model_type": "chatglm", "padded_vocab_size": 65024, "quantization_bit": 4}, "quantization_bit=4"),
        ({"model_type": "ovis", "visual_tokenizer_config": {"model_type": "siglip_visual_tokenizer"}}, "AIMv2"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_the_reason(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(surefoot.InputError, match=reason):
        resolve_model(str(tmp_path))
