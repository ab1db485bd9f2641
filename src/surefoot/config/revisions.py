"""The items of the `revisions` setting: `owner/model@REVISION` and `datasets/owner/name@REVISION`."""

import re
from collections.abc import Sequence

DATASETS = "datasets/"


def by_repository(revisions: Sequence[str]) -> dict[str, str]:
    found = {}
    for item in revisions:
        repository, _, revision = item.partition("@")
        found[repository] = revision
    return found


def is_commit(revision: object) -> bool:
    return isinstance(revision, str) and bool(re.fullmatch(r"[0-9a-f]{40}", revision))
