"""Every kernel instance that a back end is built with."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from ds4run.backends.formats import FORMATS, NARROW_TILE, Format, Scaled, product_kernels

KV_LAYOUTS = {"f16": "HalfCache", "q8_0": "ByteCache"}  # of kernels/common/kv_rows.h
ATTEND_DIMS = (64, 128, 256, 512)
ATTEND_TILES_DIMS: tuple[int, ...] = (64, 128)  # a wider head does not fit in RDNA3's registers
WIDE_DIMS = (256, 512)  # so attend_wide shares it among waves
SINKS_DIM = 64  # the widest head with sinks
WINDOWED_DIM = 256  # and with a window or selected keys
MLA_DIM = 576
EXTRAS = "WITH_EXTRAS"  # see kernels/signatures/attention.h
PER_CHANNEL = "PER_CHANNEL"  # see kernels/signatures/delta.h
LATENT_DIMS = (128, 512)
MANY_SPLITS = 12  # that each warp of `merge_splits` loads at once, where FEW_SPLITS are too few

_THREADS = {"attend_tiles": 128, "attend_step": 128}
_BLOCKS_PER_UNIT = {
    "matmul": 2,
    "expert_matmul": 2,
    "attend_tiles": 3,
    "attend_step": 3,
    "attend": 2,
    "delta_solve": 3,
    "to_half": 4,
    "rms_norm": 4,
    "expert_sum": 3,
    "rope_store": 4,
}
_FORMAT_NAMES = {*(kind.name for kind in FORMATS), *Scaled}
_FLOATS = ("F32", "F16", "BF16", "F8_E4M3", "ScaledFP8")
_MANY_BITS = ("Q5_K", "Q6_K", "Q8_0", "ScaledI8")


@dataclass(frozen=True)
class Instance:
    """A kernel template with its template arguments, each as C++ spells it."""

    template: str
    parameters: tuple[str, ...] = ()

    @property
    def symbol(self) -> str:
        return "_".join(("ds4run", self.template, *self.parameters))

    @property
    def weights(self) -> str | None:
        """The format that it is compiled for, if any."""
        first = self.parameters[0] if self.parameters else ""
        return first if first in _FORMAT_NAMES else None

    @property
    def threads(self) -> int:
        """The size of a GPU block."""
        return _THREADS.get(self.template, 256)

    @property
    def blocks_per_unit(self) -> int:
        """The blocks that should fit on one multiprocessor, which bounds their registers."""
        if "Q8Row" in self.parameters:
            return self._blocks_of_dots()
        if self.template == "grouped_matvec" and self.weights in _FLOATS:
            return 3
        if self.template in ("matmul", "expert_matmul") and self.parameters[-1] == str(NARROW_TILE):
            return 3
        if self.template == "attend_tiles" and KV_LAYOUTS["q8_0"] in self.parameters:
            return 2  # whose next keys wait in registers
        return _BLOCKS_PER_UNIT.get(self.template, 1)

    def _blocks_of_dots(self) -> int:
        """More tokens need more registers. So do the groups of formats with many bits."""
        if self.template == "matvec":
            return {"1": 4, "2": 3}.get(self.parameters[2], 2)
        return 3 if self.template == "grouped_matvec" and self.weights in _MANY_BITS else 4


@lru_cache(maxsize=None, typed=True)  # a format equals its number
def instance(template: str, *parameters: str | int | Format) -> Instance:
    return Instance(
        template, tuple(p.name if isinstance(p, Format) else str(p) for p in parameters)
    )


def _attention_instances(layout: str, gpu: bool, matrix_cores: bool) -> Iterator[Instance]:
    yield instance("rope_store", layout)
    if not gpu:
        yield from (instance(template, layout) for template in ("attend", "attend_tiles"))
        return
    yield from (instance("attend", layout, dim) for dim in ATTEND_DIMS)
    yield instance("rope_store", layout, EXTRAS)
    yield from (instance("attend", layout, dim, EXTRAS) for dim in (SINKS_DIM, WINDOWED_DIM))
    if matrix_cores:
        for template in ("attend_tiles", "attend_step"):
            yield from (instance(template, layout, dim) for dim in ATTEND_TILES_DIMS)
            yield instance(template, layout, SINKS_DIM, EXTRAS)
        yield from (instance("attend_wide", layout, dim) for dim in WIDE_DIMS)
        yield instance("attend_wide", layout, WINDOWED_DIM, EXTRAS)


@cache
def all_instances(gpu: bool, matrix_cores: bool = False) -> tuple[Instance, ...]:
    plain = ["rms_norm", "merge_splits", "route", "count_pairs"]
    plain += ["sort_pairs", "admit", "admit_layer", "admit_predicted"]
    plain += ["penalize", "top_logits", "draw", "mark"]
    plain += ["collapse_streams", "merge_streams", "turn_heads", "store_ring", "compress"]
    plain += ["score_rows", "select_rows", "mla_store", "add_bias", "glu", "sigmoid_gate"]
    plain += ["delta_mix", "delta_scan", "delta_finish", "copy_ring"]
    plain += ["previous_rows", "mean_streams", "soft_cap", "gate_ngrams", "add_convolution"]
    plain += ["layer_norm", "score_blocks", "join_channels"]
    plain += ["gather", "attend_mla", "delta_step"] if gpu else ["attend_latent"]
    plain += ["post_pairs", "await_answer", "add_answer"] if gpu else ["start_reads", "await_reads"]
    found = [instance(template) for template in plain]
    found += [instance(name, PER_CHANNEL) for name in ("delta_scan", "delta_step") if gpu]
    if gpu:
        found += [instance("attend_latent", dim) for dim in LATENT_DIMS]
    if matrix_cores:
        found.append(instance("attend_wide", KV_LAYOUTS["f16"], MLA_DIM))
        found.append(instance("attend_wide", KV_LAYOUTS["f16"], MLA_DIM, EXTRAS))
        found += [instance("attend_latent_tiles", dim) for dim in LATENT_DIMS]
        found += [instance("merge_splits", MANY_SPLITS), instance("widen_cache")]
        found += [instance("delta_solve"), instance("delta_carry")]
    for layout in KV_LAYOUTS.values():
        found += _attention_instances(layout, gpu, matrix_cores)
    found += [instance(*kernel) for kernel in product_kernels(gpu, matrix_cores)]
    return tuple(found)
