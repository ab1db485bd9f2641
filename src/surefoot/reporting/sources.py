"""Names for the files that share a source only because they have the same name, as a/test.jsonl and b/test.jsonl do."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from surefoot.groups import Example

Labels = Mapping[tuple[str, str], str]
"""Maps (source, file) to a label that tells the file from others of the same name."""


def file_labels(examples: Iterable[Example]) -> Labels:
    origins: defaultdict[str, dict[str, Path]] = defaultdict(dict)
    for source, file in {(example.source, example.file) for example in examples}:
        origin = _named_after(source, file)
        if origin:
            origins[source][file] = origin
    labels = {}
    for source, origin_by_file in origins.items():
        distinct = set(origin_by_file.values())
        if len(distinct) < 2:
            continue
        common_folder = os.path.commonpath(list(distinct))
        needs_file_name = len({origin.parent for origin in distinct}) < len(distinct)
        for file, origin in origin_by_file.items():
            label = origin.relative_to(common_folder)
            if not needs_file_name:
                label = label.parent / source
            labels[source, file] = str(label)
    return labels


def _named_after(source: str, file: str) -> Path | None:
    """Returns the file, or the folder above it, after which a data source is named, or None if there is none."""
    path = Path(os.path.abspath(file))
    if Path(path.name.removesuffix(".gz")).stem == source:
        return path
    for folder in path.parents:
        if folder.name == source:
            return folder
    return None
