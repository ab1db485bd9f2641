"""The agents' task. A parcel's city takes two lookups, and the second needs the result of the first.

python examples/agents/parcels.py [FOLDER] writes the rows that grpo.yaml reads.
"""

import json
import random
import sys
from pathlib import Path

CITIES = ("Oslo", "Lima", "Rome", "Cairo", "Delhi", "Paris", "Tokyo", "Dublin", "Madrid", "Berlin", "Vienna", "Lagos")
WORDINGS = ("Where is parcel {}?", "Which city is parcel {} in?", "Find parcel {}.")
INSTRUCTION = "Answer with the city."


def truck_of(parcel: int) -> int:
    """The truck that carries a parcel.

    Args:
        parcel: Its number.
    """
    return random.Random(f"parcel {parcel}").randrange(10, 100)


def city_of(truck: int) -> str:
    """The city that a truck is in.

    Args:
        truck: Its number.
    """
    return random.Random(f"truck {truck}").choice(CITIES)


def tasks(parcels: range) -> list[dict]:
    rows = []
    for parcel in parcels:
        question = random.Random(parcel).choice(WORDINGS).format(parcel)
        rows.append({"question": question, "answer": city_of(truck_of(parcel)), "parcel": parcel})
    return rows


HELD_OUT = tasks(range(1003, 9999, 180))


def write_tasks(folder: str | Path = "runs/parcels/data") -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", tasks(range(1002, 9999, 750))), ("held-out", HELD_OUT)):
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_tasks(*sys.argv[1:])
