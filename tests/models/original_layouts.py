"""Random checkpoints in the layouts that their makers publish, and forward passes written for those layouts."""

import io
import json

import torch
from tiny import make_tokenizer
from torch.nn import functional as F

WIDTH, HEADS, INNER, VOCABULARY = 16, 2, 24, 400
TEXTS = ["the people of the philosophy department", "你好，世界。问：答：", "[Round 1] 12 + 3 = 15", "a  b\n\nc"]


def random_weights(shapes):
    torch.manual_seed(0)
    return {name: torch.randn(shape) * 0.3 + (len(shape) == 1 and "bias" not in name) for name, shape in shapes.items()}


def save(folder, config, weights):
    (folder / "config.json").write_text(json.dumps(config))
    names = list(weights)
    for number, part in enumerate((names[::2], names[1::2]), 1):
        torch.save({name: weights[name] for name in part}, folder / f"pytorch_model-0000{number}-of-00002.bin")


def save_pieces(folder, dummy_prefix):
    import sentencepiece

    model = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    options |= {
        "add_dummy_prefix": dummy_prefix,
        "remove_extra_whitespaces": False,
        "user_defined_symbols": ["<r1>", "<r2>"],
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=330, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def rms(x, weight, eps=1e-5):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight


def attention(q, k, v, causal=True):
    """Each is [tokens, heads, size]."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[2] ** 0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1) if causal else scores
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v).flatten(1)


def turned(real, imaginary, angles):
    result = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)[:, None]
    return result.real, result.imag


def angles_for(positions, pairs, base=10_000.0):
    return torch.outer(positions.float(), base ** -(torch.arange(pairs) / pairs))


def halves_turned(x, angles):
    return torch.cat(turned(*x.chunk(2, 2), angles), 2)


def baichuan(folder, second):
    shapes = {"model.embed_tokens.weight": (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,)}
    layer = {
        "self_attn.W_pack": (3 * WIDTH, WIDTH),
        "self_attn.o_proj": (WIDTH, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    layer |= {f"mlp.{name}_proj": (INNER, WIDTH) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.{at}.{name}.weight": shape for at in range(2) for name, shape in layer.items()}
    w = random_weights(
        shapes | {"lm_head.weight": (VOCABULARY, WIDTH), "model.layers.0.self_attn.rotary_emb.inv_freq": (4,)}
    )
    kind = "BaichuanForCausalLM" if second else "BaiChuanForCausalLM"
    config = {"model_type": "baichuan", "architectures": [kind], "auto_map": {"AutoModelForCausalLM": f"own.{kind}"}}
    config |= {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2}
    config |= {"num_attention_heads": HEADS, "rms_norm_eps": 1e-5, "max_position_embeddings": 256, "pad_token_id": 0}
    save(folder, config, w)

    def forward(ids):
        x, angles = w["model.embed_tokens.weight"][ids], angles_for(torch.arange(len(ids)), WIDTH // HEADS // 2)
        for at in range(2):
            own = {name.split(".")[-2]: value for name, value in w.items() if f"layers.{at}." in name}
            q, k, v = F.linear(rms(x, own["input_layernorm"]), own["W_pack"]).view(len(ids), 3, HEADS, -1).unbind(1)
            x = x + F.linear(attention(halves_turned(q, angles), halves_turned(k, angles), v), own["o_proj"])
            h = rms(x, own["post_attention_layernorm"])
            x = x + F.linear(F.silu(F.linear(h, own["gate_proj"])) * F.linear(h, own["up_proj"]), own["down_proj"])
        head = w["lm_head.weight"]
        return F.linear(rms(x, w["model.norm.weight"]), head / head.norm(dim=1, keepdim=True) if second else head)

    return forward


def chatglm(folder, generation, ratio):
    size, root = 8, "transformer.encoder"
    layer = {
        "self_attention.query_key_value.weight": (4 * size, WIDTH),
        "self_attention.query_key_value.bias": (4 * size,),
    }
    layer |= {"self_attention.dense.weight": (WIDTH, WIDTH), "mlp.dense_h_to_4h.weight": (2 * INNER, WIDTH)}
    layer |= {"mlp.dense_4h_to_h.weight": (WIDTH, INNER)}
    layer |= {f"{name}_layernorm.weight": (WIDTH,) for name in ("input", "post_attention")}
    shapes = {
        f"transformer.{name}.weight": (VOCABULARY, WIDTH) for name in ("embedding.word_embeddings", "output_layer")
    }
    shapes |= {f"{root}.layers.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
    w = random_weights(
        shapes | {f"{root}.final_layernorm.weight": (WIDTH,), "transformer.rotary_pos_emb.inv_freq": (2,)}
    )
    config = {
        "model_type": "chatglm",
        "_name_or_path": f"THUDM/chatglm{generation}-6b",
        "padded_vocab_size": VOCABULARY,
    }
    config |= {"hidden_size": WIDTH, "ffn_hidden_size": INNER, "num_layers": 2, "num_attention_heads": HEADS}
    config |= {"kv_channels": size, "multi_query_attention": True, "multi_query_group_num": 1, "add_qkv_bias": True}
    save(folder, config | {"seq_length": 256, "layernorm_epsilon": 1e-5, "rope_ratio": ratio}, w)

    def forward(ids):
        x, places = w["transformer.embedding.word_embeddings.weight"][ids], torch.arange(len(ids))
        angles = (
            angles_for(places / ratio, size // 4) if generation == 2 else angles_for(places, size // 4, 1e4 * ratio)
        )

        def rotary(y):  # Neighbouring pairs, in the first half of each head.
            pairs = torch.stack(turned(y[..., 0 : size // 2 : 2], y[..., 1 : size // 2 : 2], angles), 3)
            return torch.cat([pairs.flatten(2), y[..., size // 2 :]], 2)

        for at in range(2):
            own = {".".join(name.split(".")[-2:]): value for name, value in w.items() if f"layers.{at}." in name}
            mixed = F.linear(
                rms(x, own["input_layernorm.weight"]), own["query_key_value.weight"], own["query_key_value.bias"]
            )
            q, k, v = mixed.view(len(ids), -1, size).split([HEADS, 1, 1], 1)
            x = x + F.linear(attention(rotary(q), rotary(k), v), own["dense.weight"])
            gate, up = F.linear(rms(x, own["post_attention_layernorm.weight"]), own["dense_h_to_4h.weight"]).chunk(2, 1)
            x = x + F.linear(F.silu(gate) * up, own["dense_4h_to_h.weight"])
        return F.linear(rms(x, w[f"{root}.final_layernorm.weight"]), w["transformer.output_layer.weight"])

    return forward


def _ovis(folder, family, config, shapes, markers):
    """Returns the weights, the language model, and what turns the tower's output into embeddings."""
    import transformers

    sizes = {"vocab_size": 80, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1, "head_dim": 8}
    text = transformers.AutoConfig.for_model(family, num_attention_heads=HEADS, num_key_value_heads=1, **sizes)
    llm, head = transformers.AutoModelForCausalLM.from_config(text), "visual_tokenizer.head"
    shapes |= {f"{head}.0.weight": (12 - markers, 4 * WIDTH), "vte.weight": (12, WIDTH)}
    w = random_weights(shapes | {f"{head}.1.{name}": (12 - markers,) for name in ("weight", "bias")})
    save(folder, config | {"llm_config": text.to_dict()}, w | {f"llm.{k}": v for k, v in llm.state_dict().items()})
    tokenizer = make_tokenizer(template=None)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)

    def embed(grid):
        """[rows, columns, width] to the embeddings of its 2 x 2 blocks, and those of the markers."""
        blocks = grid.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).reshape(-1, 4 * WIDTH)
        logits = F.layer_norm(
            F.linear(blocks, w[f"{head}.0.weight"]), (12 - markers,), w[f"{head}.1.weight"], w[f"{head}.1.bias"]
        )
        return logits.softmax(1) @ w["vte.weight"][:-markers], w["vte.weight"][-markers:]

    return w, llm, embed


TOWER = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 1, "num_attention_heads": HEADS}
TOWER |= {"num_channels": 3, "image_size": 16, "patch_size": 4}


def ovis2(folder):
    root = "visual_tokenizer.backbone"
    block = {"attn.qkv": (3 * WIDTH, WIDTH), "attn.proj": (WIDTH, WIDTH), "norm_1": (WIDTH,), "norm_2": (WIDTH,)}
    block |= {"mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER), "mlp.fc3": (INNER, WIDTH)}
    shapes = {f"trunk.blocks.0.{name}.weight": shape for name, shape in block.items()}
    shapes |= {"preprocessor.pos_embed": (1, 16, WIDTH), "preprocessor.patchifier.proj.weight": (WIDTH, 3, 4, 4)}
    shapes |= {f"preprocessor.patchifier.{name}": (WIDTH,) for name in ("proj.bias", "norm.weight")}
    shapes = {f"{root}.{name}": shape for name, shape in (shapes | {"trunk.post_trunk_norm.weight": (WIDTH,)}).items()}
    visual = {"model_type": "aimv2_visual_tokenizer", "hidden_stride": 2, "vocab_size": 12}
    visual["backbone_config"] = TOWER | {"rms_norm_eps": 1e-5, "qkv_bias": False}
    w, llm, embed = _ovis(folder, "qwen2", {"model_type": "ovis", "visual_tokenizer_config": visual}, shapes, 5)
    own = {
        name.removeprefix(f"{root}.").removeprefix("trunk.blocks.0.").removesuffix(".weight"): v
        for name, v in w.items()
    }

    def see(pixels, unit_patches):
        x = (
            F.conv2d(pixels, own["preprocessor.patchifier.proj"], own["preprocessor.patchifier.proj.bias"], 4)
            .flatten(1)
            .T
        )
        x = rms(x, own["preprocessor.patchifier.norm"]) + own["preprocessor.pos_embed"][0]
        q, k, v = F.linear(rms(x, own["norm_1"]), own["attn.qkv"]).view(16, 3, HEADS, -1).unbind(1)
        x = x + F.linear(attention(q, k, v, causal=False), own["attn.proj"])
        h = rms(x, own["norm_2"])
        x = x + F.linear(F.silu(F.linear(h, own["mlp.fc1"])) * F.linear(h, own["mlp.fc3"]), own["mlp.fc2"])
        patches, markers = embed((rms(x, 1) if unit_patches else x).view(4, 4, WIDTH))
        return torch.cat([markers[:1], patches, markers[[1, 4]]])

    return llm, see


def ovis2_5(folder):
    root = "visual_tokenizer.vit.vision_model"
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    layer |= {"mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER), "layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,)}
    parts = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    parts |= {"embeddings.patch_embedding": (WIDTH, 3, 4, 4), "post_layernorm": (WIDTH,)}
    shapes = {
        f"{root}.{name}.{kind}": shape[: None if kind == "weight" else 1]
        for name, shape in parts.items()
        for kind in ("weight", "bias")
    }
    shapes[f"{root}.embeddings.position_embedding.weight"] = (16, WIDTH)
    tower = TOWER | {"hidden_stride": 2, "window_size": 16, "layer_norm_eps": 1e-6, "fullatt_block_indexes": None}
    config = {"model_type": "ovis2_5", "vit_config": tower, "visual_vocab_size": 12}
    w, llm, embed = _ovis(folder, "qwen3", config, shapes, 4)

    def both(name):
        return [value for key, value in w.items() if f".{name}." in key]

    def see(pixels):
        patches = F.conv2d(pixels, *both("patch_embedding"), 4)
        rows, columns = patches.shape[1:]
        table = F.interpolate(both("position_embedding")[0].T.view(1, -1, 4, 4), (rows, columns), mode="bicubic")[0]
        x, places = (patches + table).flatten(1).T, torch.arange(rows * columns)
        angles = torch.cat([angles_for(places // columns, 2), angles_for(places % columns, 2)], 1)
        h = F.layer_norm(x, (WIDTH,), *both("layer_norm1"), 1e-6)
        q, k, v = (F.linear(h, *both(f"{name}_proj")).view(len(x), HEADS, -1) for name in "qkv")
        x = x + F.linear(attention(halves_turned(q, angles), halves_turned(k, angles), v, False), *both("out_proj"))
        h = F.linear(F.layer_norm(x, (WIDTH,), *both("layer_norm2"), 1e-6), *both("fc1"))
        patches, markers = embed((x + F.linear(F.gelu(h, approximate="tanh"), *both("fc2"))).view(rows, columns, WIDTH))
        return torch.cat([markers[:1], patches, markers[1:2]])

    return llm, see
