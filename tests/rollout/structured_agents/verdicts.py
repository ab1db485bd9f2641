from typing import Literal

from pydantic import BaseModel


class Verdict(BaseModel):
    stars: Literal[1, 2, 3, 4, 5]
    is_late: bool


def score(verdict):
    return verdict.stars + verdict.is_late / 2
