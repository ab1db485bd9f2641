"""The agents' task. A parcel's city takes two lookups, and the second needs the result of the first."""

import random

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
