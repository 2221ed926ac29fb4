"""A whole model on one device. The batcher drives its stage with nothing in between."""

from ds4run.engine.batcher import Batcher
from ds4run.engine.device_stage import Snapshot
from ds4run.engine.drafts.speculation import Speculation
from ds4run.engine.memory_plan import MemoryPlan
from ds4run.engine.report import Profiling
from ds4run.engine.stage import Stage
from ds4run.engine.stages.runner import Runner
from ds4run.engine.stages.station import Station
from ds4run.engine.state.pool import SequencePool
from ds4run.engine.stats import Stats
from ds4run.progress import Progress


class OneDevice(Runner):
    def __init__(self, station: Station) -> None:
        """The station has been drawn up."""
        self.station = station
        self._is_loaded = False
        backend, blueprint = station.backend, station.blueprint
        self.description = backend.description
        self.has_gpu = backend.traits.gpu
        self.shares_host_memory = backend.traits.shares_host_memory
        self.model, self.layout = blueprint.model, blueprint.storage.layout
        self.expert_layers = blueprint.experts.layers
        self.checkpoints, self.spare_host_bytes = blueprint.checkpoints, blueprint.spare_host_bytes

    @property
    def plan(self) -> MemoryPlan:
        return self.station.stage.plan if self._is_loaded else self.station.blueprint.plan

    @property
    def peak_memory(self) -> int:
        return self.station.backend.peak_allocated

    def load(self, progress: Progress, profiling: Profiling | None) -> Stage:
        self.station.backend.activate()
        self.station.load(progress, profiling)
        self._is_loaded = True
        return self.station.stage

    def batcher(self, pool: SequencePool) -> Batcher:
        found, cheap = self.station.drafters, self.station.stage.is_resident_gpu
        speculation = Speculation(found, self.plan.context, rows_are_cheap=cheap) if found else None
        return Batcher(self.station.stage, pool, speculation)

    def activate(self) -> None:
        self.station.backend.activate()

    def snapshot(self) -> Snapshot:
        return self.station.stage.snapshot()

    def load_further(self) -> float | None:
        return self.station.stage.load_further()

    def keep_no_hot_set(self) -> None:
        self.station.stage.experts.keep_no_hot_set()

    def report(self, totals: Stats) -> str:
        return self.station.report(self.station.backend.name, totals)

    def close(self) -> None:
        self.station.close()
