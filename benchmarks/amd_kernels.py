"""Shows whether an AMD card's hot kernels are lean enough to keep up with its memory.

The interpreter counts the instructions that a kernel executes. Each takes one issue slot, scalar
and memory ones too, unless it is slower than that. "Needs" is the share of the card's slots that
a kernel takes at the memory's full rate. For a prompt's kernels, "WMMA" is the share of their
slots that goes to the matrix cores.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import click
import numpy as np

from ds4run.backends import targets
from ds4run.backends.choice import open_backend
from ds4run.backends.formats import (
    FORMATS,
    dot_layouts,
    down_rows,
    matrix_core_layout,
    row_bytes,
    tile_widths,
)
from ds4run.backends.instances import KV_LAYOUTS, Instance, instance
from ds4run.launch import dense, moe
from ds4run.launch.attention import attend
from ds4run.launch.kv_cache import KvCache
from ds4run.launch.places import Parts
from ds4run.launch.routing import Route
from tests.rdna.code_object import CodeObject
from tests.support.paging import Sequences
from tests.support.rig import Rig
from tests.support.targets import interpreted

KINDS = {kind.name: kind for kind in FORMATS}
HOT_FORMATS = ("F16", "Q8_0", "Q6_K", "Q4_K", "MXFP4", "Q2_K", "Q2_0", "IQ2_XXS")
WAVE_LANES = 32

# Wide multiplications, transcendentals and 64-bit shifts.
QUARTER_RATE = re.compile(
    r"v_(mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64_|exp_|log_|rcp_|rsq_|sqrt_|sin_|cos_|.*sh.*_[bi]64)"
)

# DeepSeek V4 Flash's widths. The dense matvec has its own row count, which decides its team size.
ROWS, DIM, HIDDEN, TOP_K = 128, 4096, 2048, 6

# One of Qwen3's KV heads.
HEADS, HEAD_DIM, STEP_DEPTH, PROMPT_DEPTH, PROMPT_TOKENS = 8, 128, 32767, 2048, 16


@dataclass(frozen=True)
class Card:
    compute_units: int  # of two SIMDs each
    bytes_per_second: float
    wmma_slots: int
    clock: float = 2.9e9

    def slots(self, mnemonic):
        if mnemonic.startswith("v_wmma"):
            return self.wmma_slots
        return 4 if QUARTER_RATE.match(mnemonic) else 1

    @property
    def slots_per_byte(self):
        return 2 * self.compute_units * self.clock / self.bytes_per_second


CARDS = {"gfx1151": Card(40, 256e9, wmma_slots=32), "gfx1201": Card(64, 640e9, wmma_slots=16)}


@dataclass(frozen=True)
class Case:
    kernel: Instance
    values: int  # the weights, or the keys' and values' numbers, that it reads
    nbytes: int  # that those take. 0 for a prompt's kernel, which memory does not bound
    launch: Callable[[], object]


def products(rig, kind, dense_rows):
    dots, tiles, queue = dot_layouts(kind)[0], matrix_core_layout(kind), rig.queue

    def inputs(rows, columns, layout):
        x = rig.activations(rig.normal(rows, columns))
        x.in_layout(queue, layout)
        return x

    def by_dots(kernel, weights, launch):
        return Case(kernel, weights, row_bytes(kind, weights), launch)

    matrix = rig.matrix(kind, ROWS, DIM)[0]
    table = rig.put(np.full((TOP_K, 3), matrix.blocks.address, np.uint64))
    route = Route(rig.put(np.arange(TOP_K, dtype=np.int32)[None]), rig.put(rig.normal(1, TOP_K)))
    token, mid, batch = inputs(1, DIM, dots), inputs(TOP_K, HIDDEN, dots), inputs(128, DIM, tiles)
    wide, tall = (
        moe.ExpertShape(TOP_K, *sizes, kind, kind, kind) for sizes in ((DIM, ROWS), (ROWS, HIDDEN))
    )
    gated, summed = rig.activations(rig.normal(TOP_K, ROWS)), rig.put(rig.normal(1, ROWS))
    quantized = gated.room_for_dots(queue, kind)

    projection = rig.matrix(kind, dense_rows, DIM)[0]
    yield by_dots(
        instance("matvec", kind, dots, 1, 1),
        dense_rows * DIM,
        lambda: dense.linear(queue, token, projection),
    )
    pairs = moe.Pairs(route)
    yield by_dots(
        instance("expert_matvec", kind, dots, 2),
        2 * TOP_K * ROWS * DIM,
        lambda: moe.gate_up(queue, wide, table, pairs, token, gated.values, quantized=quantized),
    )
    yield by_dots(
        instance("expert_down", kind, dots, down_rows(kind, dots, is_lone=True)),
        TOP_K * ROWS * HIDDEN,
        lambda: moe.add_down(queue, tall, table, route, mid, summed, 1.0),
    )
    rig.tune(split_blocks=1)  # as for a matrix with rows enough to fill the card
    for width in tile_widths(kind):
        rig.tune(block_tokens=width)
        kernel, weights = instance("matmul", kind, tiles, width), 128 // width * ROWS * DIM
        yield Case(kernel, weights, 0, lambda: dense.linear(queue, batch, matrix))


def attention(rig, kv_type):
    """A step's count includes the kernel that merges its splits."""
    sequences, layout = Sequences(rig, STEP_DEPTH + 1), KV_LAYOUTS[kv_type]
    pitch = KvCache.place(Parts(), 1, HEAD_DIM, kv_type).keys.shape[-1]
    rows = sequences.put_rows(np.full((1, 1, STEP_DEPTH + 1, pitch), 0.01, np.float16))
    cache = KvCache(rows, rows, HEAD_DIM, kv_type)

    def case(template, depth, tokens, nbytes):
        queries, places = rig.put(rig.normal(tokens, HEADS * HEAD_DIM)), sequences.at(depth, tokens)
        kernel, values = instance(template, layout, HEAD_DIM), 2 * depth * HEAD_DIM
        return Case(kernel, values, nbytes, lambda: attend(rig.queue, queries, cache, places, 0.1))

    yield case("attend_step", STEP_DEPTH, 1, 2 * STEP_DEPTH * 2 * pitch)
    yield case("attend_tiles", PROMPT_DEPTH, PROMPT_TOKENS, 0)


def load_widths(disassembly):
    """The share of the code's loaded bits that come in 128-bit loads."""
    widths = Counter(map(int, re.findall(r"(?:global|flat)_load_\w*?[bui](\d+)\b", disassembly)))
    return 128 * widths[128] / sum(bits * count for bits, count in widths.items())


def report(case, card, code, executed):
    slots = {name: card.slots(name) * count for name, count in executed.items()}
    total, kernel = sum(slots.values()), code.kernels[case.kernel.symbol]
    if case.nbytes:
        share = f"{total / case.nbytes / card.slots_per_byte:>7.0%}"
    else:
        share = f"{sum(slots[name] for name in slots if 'wmma' in name) / total:>14.0%}"
    print(
        f"{case.kernel.symbol.removeprefix('ds4run_'):<38}{kernel.metadata['.vgpr_count']:>6}"
        f"{kernel.metadata['.vgpr_spill_count']:>7}"
        f"{load_widths(code.functions[kernel.entry]):>18.0%}"
        f"{total * WAVE_LANES / case.values:>15.2f}{share}"
    )


@click.command(help=__doc__)
@click.argument("formats", nargs=-1, type=click.Choice(list(KINDS), case_sensitive=False))
@click.option("--target", default="gfx1151", show_default=True, type=click.Choice(list(CARDS)))
@click.option(
    "--dense-rows",
    default=2048,
    show_default=True,
    type=click.IntRange(1),
    help="Of the dense matvec. Fewer rows are spread over more lanes each.",
)
def main(formats, target, dense_rows):
    print(f"{'':<39}VGPRs spills  in 128-bit loads  slots a value  needs   WMMA")
    with interpreted(target) as runtime, closing(open_backend("rocm")) as backend:
        code = CodeObject(targets.code_object_path(target).read_bytes())
        groups = [
            products(Rig(backend), KINDS[name], dense_rows) for name in formats or HOT_FORMATS
        ]
        groups += [attention(Rig(backend), kv_type) for kv_type in KV_LAYOUTS if not formats]
        for group in groups:
            for case in group:
                backend.synchronize()
                runtime.interpreter.mnemonics = executed = Counter()
                case.launch()
                backend.synchronize()
                report(case, CARDS[target], code, executed)


if __name__ == "__main__":
    main()
