"""verl's SFT trainers. torchrun starts them, and says how many GPUs they have."""

from collections.abc import Mapping
from typing import Any

from surefoot.importers.flag_mapper import FlagMapper
from surefoot.importers.verl import common

_COLUMNS = {
    "data.response_key": "columns.completion",
    "data.messages_key": "columns.messages",
    "data.multiturn.messages_key": "columns.messages",
    "data.tools_key": "columns.tools",
}


def convert_sft(mapper: FlagMapper, torchrun_options: Mapping[str, Any]) -> None:
    mapper.settings["algorithm"] = "sft"
    common.convert_model(mapper, "model")
    common.convert_data(mapper, default_batch=256)
    mapper.settings["limits.tokens"] = 1024
    mapper.copy({"data.max_length": "limits.tokens"} | _COLUMNS)
    if "model.partial_pretrain" in mapper.given:  # The earlier trainer has defaults of its own.
        mapper.settings |= {"optim.betas": [0.9, 0.95], "optim.warmup": 0.1, "optim.schedule": "cosine"}
        common.convert_optimizer(mapper, "optim", default_lr=1e-5)
    else:
        common.convert_optimizer(mapper, "optim", default_lr=1e-3)
    common.convert_trainer(mapper, default_epochs=4)
    common.convert_sharding(mapper, "")
    per_node = torchrun_options.get("nproc_per_node")
    nodes = torchrun_options.get("nnodes", 1)
    if isinstance(per_node, int) and isinstance(nodes, int):
        mapper.set("workers", per_node * nodes)
    mapper.not_needed(
        {
            r"data\.(multiturn\.enable|ignore_input_ids_mismatch)": "each turn is trained as the model would write it",
            r"data\.truncation": "replies are cut at limits.tokens",
        }
    )
    mapper.not_needed(common.NOT_NEEDED)
