"""TRL's data sets: one by `dataset_name`, or a mixture under `datasets`."""

import re
from pathlib import Path
from typing import Any

from surefoot.config import load_config
from surefoot.data.files import is_hub_name, read_rows
from surefoot.data.rows.messages import as_list
from surefoot.errors import InputError
from surefoot.importers.flag_mapper import SWITCHED_OFF, FlagMapper
from surefoot.importers.hf_trainer import UNTEMPLATED


def convert_data(mapper: FlagMapper) -> None:
    evaluates = mapper.get(mapper.first_given("eval_strategy", "evaluation_strategy"), "no") not in ("no", False)
    if isinstance(mapper.get("datasets"), list):
        _convert_mixture(mapper)
        if evaluates:
            mapper.copy({"test_split_size": "eval.holdout"})
    elif mapper.path("dataset_name"):
        name = str(mapper.get("dataset_name"))
        subset = mapper.get("dataset_config")
        train = _spec(name, subset, mapper.get("dataset_train_split", "train"))
        mapper.set("data", train, "dataset_name", "dataset_config", "dataset_train_split")
        if evaluates:
            mapper.set("eval.data", _spec(name, subset, mapper.get("dataset_test_split", "test")), "dataset_test_split")
    mapper.not_needed({"dataset_test_split|test_split_size": SWITCHED_OFF})
    mapper.neutral({"dataset_text_field": "text"})
    mapper.copy({"dataset_text_field": "columns.text", "chat_template_kwargs": "chat_template_kwargs"})
    _convert_template(mapper)


def _spec(name: str, subset: Any, split: Any) -> Any:
    spec = {"name": name}
    if subset:
        spec["subset"] = subset
    if split != "train" or _has_train_files(Path(name).expanduser()):
        spec["split"] = split
    if len(spec) == 1:
        return name
    return spec


def _has_train_files(folder: Path) -> bool:
    """Whether a folder has files named for the train split. If not, `datasets` takes all of it for that split."""
    return folder.is_dir() and any(re.search(r"(?<![a-z])train(?![a-z])", path.name) for path in folder.glob("**/*"))


def _convert_mixture(mapper: FlagMapper) -> None:
    specs = []
    for item in mapper.get("datasets"):
        if not isinstance(item, dict) or "path" not in item:
            raise InputError(f"Each item of TRL's `datasets` needs a `path`, and {item!r} has none.")
        split = item.get("split", "train")
        files = item.get("data_files")
        if isinstance(files, dict):
            files = files.get(split)
        if files and item["path"] in ("json", "csv", "parquet", "text"):
            specs += as_list(files)
            item = item | {"data_files": None}
        else:
            specs.append(_spec(str(item["path"]), item.get("name"), split))
        for key in ("data_files", "data_dir", "fraction"):
            if item.get(key):
                raise InputError(
                    f"`{key}` chooses the rows of the data set {item['path']}, and has no counterpart. Take it out, "
                    "and give the config's `data` the files or a `sample`."
                )
        if item.get("columns"):
            mapper.warnings.append(f"`columns` of the data set {item['path']} has no counterpart, so all are read.")
    mapper.set("data", specs, "datasets")


def _convert_template(mapper: FlagMapper) -> None:
    """Turns the chat template off for plain-text prompts, since TRL applies it only to lists of messages."""
    row = _first_local_row(mapper.settings.get("data"))
    if row is None:
        mapper.warnings.append(
            f"If the data's prompts are plain text, TRL gives them no chat template. Then add template='{UNTEMPLATED}'."
        )
    elif isinstance(row.get("chosen", row.get("prompt")), str):
        mapper.set("template", UNTEMPLATED)


def _first_local_row(data: Any) -> dict[str, Any] | None:
    try:
        for spec in load_config({"data": data}).data[:1]:
            if not is_hub_name(spec.name):
                _, _, row = next(read_rows(spec))
                return row
    except InputError:
        pass  # Training will report the data's fault.
    return None
