"""The private parts of other libraries still do what `surefoot.internals` takes them to, and only it names them."""

import ast
import inspect
from pathlib import Path

import peft
import pytest
import torch
import transformers
from peft.tuners.lora import ParamWrapper
from torch import nn
from transformers.integrations import moe

import surefoot
from surefoot import internals

DOCUMENTED = {"_asdict", "_fields", "_replace", "_exit", "_dynamo", "_check", "_foreach_norm", "_foreach_mul_"}
PYTHONS_OWN = {"_clear", "_run_exitfuncs"}
DISPATCH_MODE = "torch.utils._python_dispatch._get_current_dispatch_mode"
PRIVATE_MODULES = ("transformers.core_model_loading", "transformers.utils.chat_parsing")


def foreign_names(tree, ours):
    for node in ast.walk(tree):
        name = ""
        if isinstance(node, ast.Attribute):
            name = node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            name = str(getattr(node.args[1], "value", ""))
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("surefoot"):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (path for path in paths if "._" in path or path.startswith(PRIVATE_MODULES))
        if name.startswith("_") and not name.startswith("__") and name not in ours | DOCUMENTED | PYTHONS_OWN:
            yield name


def own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_other_module_names_a_private_part_of_a_library():
    trees = {path: ast.parse(path.read_text()) for path in Path(surefoot.__file__).parent.rglob("*.py")}
    ours = {name for tree in trees.values() for name in own_names(tree)}
    found = {path.name: names for path, tree in trees.items() if (names := set(foreign_names(tree, ours)))}
    assert {"_attn_implementation", "_parameters", "_weight_conversions"} <= found.pop("internals.py")
    # It runs inside vLLM, where surefoot is not installed, and `make test-vllm` tries these.
    assert found.pop("surefoot_arrivals.py") == {"_C", "_cdata", "_layerwise_process", DISPATCH_MODE}
    assert not found


@pytest.fixture
def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_hidden_layers=1, num_local_experts=2, **sizes)
    return transformers.MixtralForCausalLM(config)


def test_a_copy_with_other_parts_leaves_the_module_as_it_was():
    layer = nn.Linear(2, 2, bias=False)
    inputs = torch.ones(2)
    assert internals.with_parts(layer, {"weight": 3 * torch.eye(2)})(inputs).tolist() == [3, 3]
    assert internals.with_parts(nn.Sequential(layer), {}, {"0": torch.neg})(inputs).tolist() == [-1, -1]
    assert isinstance(layer.weight, nn.Parameter)


def test_the_tables_of_weights_and_children_are_live():
    parent = nn.Sequential(nn.Linear(2, 2))
    internals.own_weights(parent[0])["bias"] = None
    assert parent[0].bias is None
    internals.children(internals.share_children(parent, nn.Module()))["0"] = nn.Identity()
    assert isinstance(parent[0], nn.Identity)


def test_the_attention_is_chosen_anew_for_each_pass(mixtral):
    layers = []

    def attend(module, query, *others, **options):
        layers.append(module.layer_idx)
        return query.transpose(1, 2), None

    transformers.AttentionInterface.register("counted", attend)
    assert internals.attention_name(mixtral.config) == "sdpa"
    internals.set_attention_name(mixtral.config, "counted")
    mixtral(torch.tensor([[1, 2]]))
    assert layers == [0]


def test_experts_keep_their_interface(mixtral):
    experts = mixtral.model.layers[0].mlp.experts
    assert internals.is_grouped(experts) and not internals.is_grouped(mixtral.model.layers[0].mlp)
    gate, up = torch.randn(2, 3, 12)
    torch.testing.assert_close(internals.gate_experts(experts, torch.cat([gate, up], 1)), nn.functional.silu(gate) * up)
    source = inspect.getsource(moe)
    assert ("_apply_post_expert_norm" in source) == ("has_post_expert_norm" in source)
    assert "self._did_swap_in_out_features" in inspect.getsource(ParamWrapper)


def test_stored_names_convert_both_ways(mixtral, tmp_path):
    mixtral.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    stored = internals.as_stored(loaded, loaded.state_dict())
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight" in stored
    assert internals.unused_names(loaded, [*stored, "mtp.weight"]) == ["mtp.weight"]


def test_modules_that_stay_in_fp32_are_named():
    assert "e_score_correction_bias" in internals.modules_in_fp32(transformers.DeepseekV3ForCausalLM)


def test_a_lora_layer_asks_for_its_adapters_in_each_pass():
    config = peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(2, 2)), "ours")
    names = []
    internals.set_active_adapters(model[0], names)
    inputs = torch.ones(1, 2)
    assert torch.equal(model(inputs), model[0].base_layer(inputs))
    names.append("ours")
    assert not torch.equal(model(inputs), model[0].base_layer(inputs))


def test_the_private_operators_compute_what_public_ones_do():
    inputs, weight = torch.randn(2, 64, 64)
    pack, multiply = internals.onednn_linear()
    torch.testing.assert_close(multiply(inputs, pack(weight, 64), None, "none", [], ""), inputs @ weight.T)
    probabilities = inputs.requires_grad_().softmax(1)
    (expected,) = torch.autograd.grad(probabilities, inputs, weight)
    torch.testing.assert_close(internals.softmax_backward(weight, probabilities), expected)


def test_a_dialect_of_json_is_parsed():
    dialect = {"unquoted_keys": True, "string_delims": [["<", ">"]]}
    assert internals.parse_json_dialect("{city: <Oslo>}", dialect) == {"city": "Oslo"}
