"""How work is divided on each kind of GPU, and what `ds4run bench --tune` found for this one.

These settings fix the order of sums. So they may depend on the card, and never on the cache.
"""

import json
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ds4run.files import atomic_path, cache_folder

VERSION = 1

Choices = dict[str, tuple[int, ...]]

DECODE_CHOICES: Choices = {"lane_pieces": (2, 4, 8), "attention_splits": (8, 16, 32)}
PROMPT_CHOICES: Choices = {
    "block_tokens": (32, 64, 128),
    "split_blocks": (64, 128, 256),
    "hot_rows": (2, 4, 8),
}
CHOICES = DECODE_CHOICES | PROMPT_CHOICES


@dataclass(frozen=True)
class Tuning:
    lane_pieces: int  # of a row of weights, the fewest that each lane of its team should take
    attention_splits: int  # the parts into which decoding divides the keys
    block_tokens: int = 128  # the most tokens that share one decoding of a tile of weights
    split_blocks: int = 64  # a dense product splits its columns until it has up to so many blocks
    hot_rows: int = 8  # the pairs that put an expert on the hotlist

    # The rest are the vendor's, and no file keeps them.

    # Up to so many tokens take narrow tiles, and so do all experts with up to so many on average.
    # On RDNA3, one narrow tile takes 70% of a wide one's instructions.
    narrow_pairs: int = field(default=32, compare=False)
    # For up to so many tokens, experts may take each pair by itself, and not in groups.
    lone_tokens: int = field(default=1, compare=False)
    # That is, if the tokens after the first need no more than so many products.
    lone_products: int = field(default=sys.maxsize, compare=False)
    # Floats, such as a router's, take dot products up to so many tokens times weights.
    float_dot_products: int = field(default=0, compare=False)


# On Zen 3, panels catch up with dot products at 9 pairs, where those start a third pass.
CPU = Tuning(lane_pieces=2, attention_splits=4, hot_rows=9)

# An H100 waits on latency, so it wants many short lanes. On AMD, a lane's fixed instructions would
# outnumber those for two pieces: see `python -m benchmarks.amd_kernels`. That row is not timed.
_VENDORS = {
    "cuda": Tuning(
        lane_pieces=2,
        attention_splits=32,
        split_blocks=256,
        hot_rows=4,
        narrow_pairs=64,  # on an H200, 128 is faster for Q4_K, and slower for Q8_0
        lone_tokens=8,  # its L2 cache serves an expert's second pair faster than groups are found
        lone_products=3 << 25,  # for gate and up, 5 tokens of Qwen3-30B-A3B or 2 of V4 Flash
        float_dot_products=1 << 26,  # where it breaks even with the three launches of tiles
    ),
    "rocm": Tuning(lane_pieces=4, attention_splits=32),
}


def tuning_for(vendor: str, card: str) -> Tuning:
    """What was saved for this card; or its vendor's, if that is absent, damaged or newer.

    A file may lack the settings for prompts, which then stay the vendor's.
    """
    default = _VENDORS[vendor]
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        stored = {name: getattr(default, name) for name in PROMPT_CHOICES}
        stored = stored | json.loads(_path(card).read_bytes())
        settings = {name: known[known.index(stored[name])] for name, known in CHOICES.items()}
        if stored["version"] == VERSION:
            return replace(default, **settings)
    return default


def save_tuning(card: str, tuning: Tuning) -> Path:
    settings = {name: getattr(tuning, name) for name in CHOICES}
    with atomic_path(path := _path(card)) as partial:
        partial.write_text(json.dumps({"version": VERSION, **settings}))
    return path


def _path(card: str) -> Path:
    return cache_folder() / "tuning" / (re.sub(r"[^a-z0-9]+", "-", card.lower()) + ".json")
