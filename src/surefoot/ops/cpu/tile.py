"""Attention of one tile of queries, which lie in a vector's lanes, over blocks of keys. It computes in fp32.

Tree attention and paged attention share it. With the queries in the lanes, the softmax needs no sum across lanes, and
keys and values are read as they lie. Logits are in bits, which means times log2(e).
"""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import overload

from surefoot.ops.cpu.launch import Constant
from surefoot.ops.cpu.products import ROWS, multiply
from surefoot.ops.cpu.simd import (
    LANES,
    OPTIONS,
    Pointer,
    Vector,
    exp2,
    fill,
    full,
    helper,
    load,
    load_first,
    maximum,
    padded,
    pointer_like,
    put,
    store,
    tanh,
    where_less,
)

KEYS = 32
"""The most keys in a block."""
NO_WINDOW = 2**30
NOTHING = -1e30
"""The highest logit of a query that has seen no key. It is finite, so that differences are not NaN."""


class Tile(NamedTuple):
    """A thread's working memory. Heads are padded to `width`, which is whole vectors."""

    size: int
    width: int
    queries: Pointer  # [width, LANES]
    outputs: Pointer  # [width, LANES]
    keys: Pointer  # [KEYS, width]
    values: Pointer  # [KEYS, width]
    logits: Pointer  # [KEYS, LANES]
    key_places: Pointer  # [KEYS, 3]
    """The first place whose query sees each key, the first after it that does not, and the key's depth."""
    places: Pointer  # [LANES]
    least_depths: Pointer  # [LANES]
    highest: Pointer  # [LANES]
    totals: Pointer  # [LANES]


def size_argument(size: int) -> int:
    """Returns an attention head's size as a kernel's argument. The usual sizes get machine code of their own."""
    return Constant(size) if size in (64, 128) else size


@helper
def tile_floats(size: int) -> int:
    return 2 * padded(size) * (LANES + KEYS) + KEYS * (LANES + 3) + 4 * LANES


@helper
def tile_in(room: Pointer, size: int) -> Tile:
    """Divides scratch memory of `tile_floats` numbers into an attention tile's buffers, for heads of this size."""
    fill(room, tile_floats(size), 0)
    width = padded(size)
    keys = room + 2 * width * LANES
    logits = keys + 2 * width * KEYS
    places = logits + KEYS * (LANES + 3)
    blocks = (room, room + width * LANES, keys, keys + width * KEYS, logits, logits + KEYS * LANES)
    return Tile(size, width, *blocks, places, places + LANES, places + 2 * LANES, places + 3 * LANES)


@helper
def reset(tile: Tile, rows: int) -> None:
    """Clears an attention tile's queries, outputs and running softmax, and hides every key from its lanes."""
    fill(tile.queries, tile.width * rows, 0)
    fill(tile.outputs, tile.width * rows, 0)
    store(tile.places, full(-1))
    store(tile.highest, full(NOTHING))
    store(tile.totals, full(0))


@helper
def least_depth(depth: int, window: int, chunked: bool) -> int:
    """Returns the position of the first key that a query sees, under a sliding window or chunked attention."""
    if chunked:
        return depth - depth % window
    return max(0, depth - window + 1)


def _scale_of(row: Pointer, size: int, like: Pointer) -> float:
    """Returns the scale of one head of a cached key or value: 1, or in int8 the four bytes after the head."""
    raise NotImplementedError


@overload(_scale_of, jit_options=OPTIONS, strict=False)
def _scale_by_type(row: Any, size: Any, like: Any) -> Any:
    if row.dtype == types.int8:
        return lambda row, size, like: pointer_like(row + size, like)[0]
    return lambda row, size, like: 1.0


@helper
def read_head(target: Pointer, source: Pointer, size: int, scale: float) -> None:
    """Copies one attention head into whole vectors of fp32, times a scale."""
    scale *= _scale_of(source, size, target)
    for index in range(0, size, LANES):
        store(target + index, load_first(source + index, size - index) * scale)


@helper
def set_lane(columns: Pointer, lane: int, head: Pointer, size: int) -> None:
    for index in range(size):
        columns[index * LANES + lane] = head[index]


@helper
def write_lane(target: Pointer, columns: Pointer, lane: int, size: int, scale: float) -> None:
    for index in range(size):
        put(target + index, columns[index * LANES + lane] * scale)


@helper
def set_query(tile: Tile, lane: int, query: Pointer, scale: float) -> None:
    read_head(tile.keys, query, tile.size, scale)
    set_lane(tile.queries, lane, tile.keys, tile.size)


@helper
def set_key(tile: Tile, index: int, key: Pointer, value: Pointer, begin: int, end: int, depth: int) -> None:
    read_head(tile.keys + index * tile.width, key, tile.size, 1.0)
    read_head(tile.values + index * tile.width, value, tile.size, 1.0)
    tile.key_places[3 * index] = begin
    tile.key_places[3 * index + 1] = end
    tile.key_places[3 * index + 2] = depth


@helper
def dot_products(target: Pointer, heads: Pointer, count: int, columns: Pointer, tile: Tile) -> None:
    """Writes `heads` [count, width] times `columns` [width, LANES] to `target` [count, LANES]."""
    for first in range(0, count, ROWS):
        products = multiply(ROWS, heads + first * tile.width, (tile.width, 1, LANES, 0), columns, tile.size, None)
        for row in range(ROWS):
            store(target + (first + row) * LANES, products[row])


@helper
def add_weighted(target: Pointer, decay: Vector, heads: Pointer, count: int, weights: Pointer, tile: Tile) -> None:
    """Scales `target` [width, LANES], and adds the `heads` [count, width] under `weights` [count, LANES]."""
    for first in range(0, tile.size, ROWS):
        products = multiply(ROWS, heads + first, (1, tile.width, LANES, 0), weights, count, None)
        for row in range(ROWS):
            place = target + (first + row) * LANES
            store(place, load(place) * decay + products[row])


@helper
def masked_logits(tile: Tile, index: int, softcap: float) -> Vector:
    """Returns one key's capped logits, with minus infinity for the queries that do not see it."""
    logits = load(tile.logits + index * LANES)
    if softcap:
        logits = tanh(logits * (1 / softcap)) * softcap
    places = load(tile.places)
    logits = where_less(places, tile.key_places[3 * index], -math.inf, logits)
    logits = where_less(places, tile.key_places[3 * index + 1], logits, -math.inf)
    return where_less(tile.key_places[3 * index + 2], load(tile.least_depths), -math.inf, logits)


@helper
def attend(tile: Tile, count: int, softcap: float) -> None:
    """Adds a block of `count` keys to the tile's running softmax."""
    dot_products(tile.logits, tile.keys, count, tile.queries, tile)
    highest = load(tile.highest)
    for index in range(count):
        logits = masked_logits(tile, index, softcap)
        store(tile.logits + index * LANES, logits)
        highest = maximum(highest, logits)
    decay = exp2(load(tile.highest) - highest)
    totals = load(tile.totals) * decay
    for index in range(count):
        weights = exp2(load(tile.logits + index * LANES) - highest)
        store(tile.logits + index * LANES, weights)
        totals += weights
    store(tile.highest, highest)
    store(tile.totals, totals)
    add_weighted(tile.outputs, decay, tile.values, count, tile.logits, tile)
