"""The items of the two list settings, `data` and `rewards`, and the short forms that users write them in."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Self

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from surefoot.plugins import FROM_PYTHON, name_of

REASONING_GYM = "reasoning_gym:"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """Returns a copy of the config section with these values, unvalidated. Their names may be dotted."""
        copy = self
        for name, value in changes.items():
            key, _, rest = name.partition(".")
            if rest:
                value = getattr(copy, key).updated({rest: value})
            copy = copy.model_copy(update={key: value})
        return copy


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("Python knows no such encoding. Give one such as utf-8, cp1251 or shift_jis") from None
    return name


class DataSpec(Section):
    name: str
    """A file, a folder or glob of files, a Hub data set, or `reasoning_gym:TASK`."""
    weight: float = Field(1.0, gt=0)
    """How many times an epoch passes over these rows."""
    subset: str | None = None
    split: str | None = None
    sample: int | None = Field(default=None, gt=0)
    """Use only this many of the rows, drawn at random."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The options of a reasoning-gym task."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The encoding of its text files, such as `cp1251`. It is detected unless it is given."""
    default_splits: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
    """Without `split`, the first of these that the data set has is read. The default is `train`, or its only one."""
    rows: Any = Field(default=None, exclude=True, repr=False)
    """A list of rows or a `datasets.Dataset`, when given from Python."""


class RewardSpec(Section):
    name: str
    """A built-in reward, `file.py:name`, `module:name`, or a reward model's folder or Hub name."""
    weight: float = 1.0
    sources: list[str] = Field(default_factory=list)
    """The data sources whose rows this reward grades. Empty means all."""
    options: dict[str, Any] = Field(default_factory=dict)
    per_group: bool = False
    """Call the function once for each prompt, with lists that hold all of its completions. `judge` then ranks them."""
    function: Callable[..., Any] | None = Field(default=None, exclude=True, repr=False)
    """The reward itself, when given from Python."""


def _as_list(value: Any) -> Sequence[Any]:
    """Returns a list or tuple as it is, and anything else as a list of one."""
    if isinstance(value, list | tuple):
        return value
    return [value]


def _parse_weighted(item: str | os.PathLike[str]) -> dict[str, Any]:
    """Parses an item of the `data` or `rewards` setting, `name` or `name@weight`, into a dict."""
    text = os.fspath(item)
    match = re.fullmatch(r"(.+)@(-?\d*\.?\d+(?:e-?\d+)?)", text)
    if match:
        return {"name": match[1], "weight": match[2]}
    return {"name": text}


def _is_data_spec(item: Mapping[str, Any]) -> bool:
    if "options" in item and not isinstance(item["options"], Mapping):  # A multiple-choice row.
        return False
    return "name" in item and set(item) <= set(DataSpec.model_fields)


def _data_specs(value: Any) -> list[Any]:
    if value is None:
        return []
    items = _as_list(value)
    if items and isinstance(items[0], Mapping) and not _is_data_spec(items[0]):
        items = [value]  # These are the rows of one data set.
    specs: list[Any] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            specs.append(_parse_weighted(item))
        elif isinstance(item, DataSpec) or (isinstance(item, Mapping) and "name" in item):
            specs.append(item)
        elif hasattr(item, "__iter__"):
            specs.append({"name": f"{FROM_PYTHON}{len(specs) or ''}", "rows": item})
        else:
            raise ValueError("expected a file, a Hub data set or a list of rows")
    return specs


def _reward_specs(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, Mapping) and "name" not in value:
        value = list(value.items())
    specs: list[Any] = []
    for item in _as_list(value):
        weight = {}
        if isinstance(item, tuple) and len(item) == 2:
            weight = {"weight": item[1]}
            item = item[0]
        if isinstance(item, str | os.PathLike):
            item = _parse_weighted(item) | weight
        elif callable(item):
            name = name_of(item).strip("<>")
            item = {"name": f"{FROM_PYTHON}:{name}", "function": item} | weight
        elif isinstance(item, Mapping) and callable(item.get("name")):
            item = {**item, **_reward_specs(item["name"])[0]}
        specs.append(item)
    return specs


def _code_name(code: Any) -> str:
    if isinstance(code, str):
        return code
    return f"{FROM_PYTHON}:{name_of(code)}"


def _parse_scalars(value: Any) -> Any:
    """Parses numbers, booleans and null out of text, as a command line gives them. Other text stays as it is."""
    if isinstance(value, dict):
        return {name: _parse_scalars(item) for name, item in value.items()}
    if isinstance(value, str) and re.fullmatch(r"(?i)true|false|yes|no|on|off|null|-?\d+(\.\d+)?(e[-+]\d+)?", value):
        return yaml.safe_load(value.lower())
    return value


Options = Annotated[dict[str, Any], AfterValidator(_parse_scalars)]
"""Keywords for code that is not ours."""
Code = Annotated[str | Callable[..., Any], PlainSerializer(_code_name, when_used="json")]
"""The user's code, as `file.py:name` or as the function or class itself."""
CodeList = Annotated[list[Code], BeforeValidator(_as_list)]
DataList = Annotated[list[DataSpec], BeforeValidator(_data_specs)]
RewardList = Annotated[list[RewardSpec], BeforeValidator(_reward_specs)]
