"""Adds up the memory that a model will take, before any of it is taken."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ds4run.arch import build_model
from ds4run.arch.decoder import Decoder
from ds4run.arch.drafts.files import build_draft
from ds4run.arch.weights import Weights
from ds4run.backends import host
from ds4run.backends.base import Backend, Traits
from ds4run.backends.instances import Instance
from ds4run.engine.draws import sampling_scratch
from ds4run.engine.expert_memory import ExpertMemory, asked_bytes, divide_experts, is_in_memory
from ds4run.engine.graph_probe import probe_bytes
from ds4run.engine.inputs import Inputs
from ds4run.engine.memory_plan import MemoryPlan, with_experts
from ds4run.engine.options import Options
from ds4run.engine.passes import HEAD_ROWS, Passes, Shape, Tables
from ds4run.engine.share import Share
from ds4run.engine.stage import STEP_ROWS, Limits
from ds4run.engine.state.checkpoints import planned_checkpoints
from ds4run.engine.state.layout import Layout
from ds4run.engine.state.storage import StoragePlan
from ds4run.errors import DeviceError, InputError
from ds4run.experts import reader
from ds4run.experts.loans import plan_loans
from ds4run.experts.pools import minimum_bytes, total_bytes
from ds4run.experts.residency import ExpertPlan, bookkeeping_bytes
from ds4run.experts.store import RehearsedExperts
from ds4run.experts.tensors import ExpertLayer
from ds4run.launch.activations import FEW_TOKENS
from ds4run.launch.memory import Arena, ceil_div
from ds4run.launch.places import PAGE_TOKENS
from ds4run.launch.queue import Queue, Rehearsal
from ds4run.modelfile import ModelFile
from ds4run.sizes import format_bytes

# Tokens in one pass of a prompt. They depend only on the kind of device, because other batches
# round differently. A GPU's is large so that each expert it uploads serves many tokens.
_GPU_BATCH = 4096
_CPU_BATCH = 512

# The same while a reply waits. With a cache, a GPU's whole batch takes little longer than this.
_GPU_CHUNK = 256
_CPU_CHUNK = 128

_SLOTS = 64  # sequences that may be on the device at once, or more if more are planned

# An automatic context is at least the longest of these that leaves most memory to the experts.
_AUTO_CONTEXTS = (32768, 16384, 8192, 4096, 2048)
_AUTO_CONTEXT_SHARE = 0.2
_KEPT_CACHE_SHARE = 0.25  # and a longer one is offered if, when full, it leaves this of the cache

# Of an automatic cache's room, the most that is left for the rolling states of unplanned sequences.
_STATES_SHARE = 0.02

# Left free for the runtime, graphs, other programs and this interpreter. Unmeasured.
_RESERVE_BYTES = 768 << 20
_RESERVE_SHARE = 0.1


class DoesNotFit(DeviceError):
    """The device works, but has too little memory."""

    needed = 0  # in bytes


@dataclass(frozen=True)
class Blueprint:
    """A model, or a stage's share of it, laid out for one device and ready to load."""

    weights: Weights
    model: Decoder
    share: Share
    inputs: Inputs
    scratch: Arena
    kernels: Sequence[Instance]
    experts: ExpertPlan
    storage: StoragePlan
    tables: Tables
    limits: Limits
    drafts: bool
    deferred_inputs: Arena  # which is empty unless steps with drafts defer
    checkpoints: int  # that each planned session may keep
    plan: MemoryPlan
    expert_memory: ExpertMemory
    spare_host_bytes: int  # once the caches, which take their memory as they fill, are full
    draft_model: "Blueprint | None" = None


def draw_up(
    file: ModelFile,
    options: Options,
    backend: Backend,
    draft_layers: ModelFile | None = None,
    draft_model: Blueprint | None = None,
) -> Blueprint:
    """Raises `DeviceError` only for what another device might be able to hold."""
    traits, share = backend.traits, options.share
    weights = Weights(file, traits, share.held)
    model = build_model(weights)
    take_kv_type(model, file, options)
    if draft_layers:
        model.draft = build_draft(model, weights, draft_layers)
        if model.draft.first_block < model.held_blocks.start:
            raise InputError(
                f"The drafter {model.draft.name} reads layer {model.draft.first_block}, which the "
                "last stage must then hold. Change --split, or use --draft lookup."
            )
    dense = weights.dense_bytes + (draft_model.plan.total if draft_model else 0)
    available = share.device_memory(backend)
    usable = unreserved = less_reserve(available)
    limit = f"on {backend.name}, where {format_bytes(available - usable)} must stay free"
    if (most := options.device_bytes(available)) is not None and most < usable:
        usable, limit = most, f"in the {format_bytes(most)} that --max-device-memory allows"

    kv_share = int((usable - dense) * _AUTO_CONTEXT_SHARE)
    storages = _storages(model, options, kv_share)
    batch_size = options.batch_size or usual_batch(traits.gpu)
    batch_size = min(batch_size, storages[-1].context)
    layers, state_bytes = weights.expert_layers, storages[0].layout.state_bytes
    drafts = options.draft != "none"
    defers = drafts and storages[0].layout.defers_drafts(FEW_TOKENS)
    rehearsal = Rehearsal(traits)
    queue, tables = Queue(rehearsal, Arena(), options.precise), Tables(model, storages[0], drafts)
    store, caches = RehearsedExperts(layers), storages[0].layout.caches
    longest = storages[0].context
    passes = Passes(model, queue, store, Inputs(model), 0, caches, tables, longest, Arena())
    if not model.has_embedding:
        passes = replace(passes, inputs=Inputs(model, passes.handed_row()))
    _rehearse(passes, batch_size, defers)

    rolling_bytes = storages[0].layout.rolling_bytes
    checkpoints = planned_checkpoints(rolling_bytes, options.sessions, share.ram())
    if share.checkpoints is not None:
        checkpoints = share.checkpoints
    checkpoint_bytes = checkpoints * options.sessions * state_bytes
    scratch = queue.scratch.size + tables.arena.size + passes.deferred_inputs.size
    scratch += bookkeeping_bytes(layers, traits.gpu) + probe_bytes(traits)
    room = min(usable, unreserved - checkpoint_bytes * traits.shares_host_memory)
    room -= dense + scratch
    top_k = model.sizes.top_k
    sharing = _Sharing(options, traits, layers, top_k, room, checkpoint_bytes, kv_share)
    storage, memory = sharing.choose(storages)
    experts = ExpertPlan(
        layers=layers,
        top_k=top_k,
        pools=memory.pools,
        homes=memory.homes,
        pins_file=memory.pins_file,
        offloads=not (options.deterministic or traits.shares_host_memory),
        threads=options.threads,
        precise=options.precise,
    )
    readers = bool(memory.pools) + bool(memory.homes)
    plan = MemoryPlan(
        device=backend.name,
        context=storage.context,
        batch_size=batch_size,
        available=available,
        dense=dense,
        kv_cache=storage.nbytes,
        scratch=scratch,
        experts=0,
        all_experts=sum(layer.nbytes for layer in layers),
        placement="resident",
        read_buffers=readers * reader.BUFFER_BYTES + memory.least_bytes,
        checkpoints=checkpoint_bytes,
        borrowed_kv=len(storage.loans) * storage.layout.page_bytes,
        cpu_offload=experts.offload_bytes(),
        drafter=_drafter_name(model, draft_model),
        layers=(model.held_blocks[0], model.held_blocks[-1]),
        threads=experts.offload_threads() if traits.gpu else options.threads or host.core_count(),
    )
    plan = with_experts(plan, memory, model.sizes.experts)
    if plan.total > usable:
        error = DoesNotFit(
            f"The model does not fit {limit}. It needs {plan}. "
            "Lower --context, --batch-size or --expert-cache, or free some memory."
        )
        error.needed = plan.total
        raise error
    if state_bytes:
        spare_states = max(room - storage.nbytes - plan.experts, 0) // state_bytes
        storage = replace(storage, slots=min(storage.slots, options.sessions + spare_states))
    on_host = plan.host_cache + plan.read_buffers + plan.checkpoints + plan.cpu_offload
    on_host += plan.total * traits.shares_host_memory
    on_host -= plan.all_experts * (plan.pins_file and is_in_memory(layers))
    return Blueprint(
        weights=weights,
        model=model,
        share=share,
        inputs=passes.inputs,
        scratch=queue.scratch,
        kernels=list(rehearsal.kernels),
        experts=experts,
        storage=storage,
        tables=Tables(model, storage, drafts),
        limits=replace(_limits(options, traits, plan), lookback=model.lookback),
        drafts=drafts,
        deferred_inputs=passes.deferred_inputs,
        checkpoints=checkpoints,
        plan=plan,
        expert_memory=memory,
        spare_host_bytes=max(share.ram() - on_host, 0),
        draft_model=draft_model,
    )


def take_kv_type(model: Decoder, file: ModelFile, options: Options) -> None:
    if options.kv_type not in model.kv_types:
        raise InputError(
            f"{file.architecture} has no {options.kv_type} KV cache. Leave out --kv-type."
        )
    model.kv_type = options.kv_type


def less_reserve(available: int) -> int:
    return available - min(_RESERVE_BYTES, int(available * _RESERVE_SHARE))


def usual_batch(gpu: bool) -> int:
    return _GPU_BATCH if gpu else _CPU_BATCH


def _drafter_name(model: Decoder, draft_model: Blueprint | None) -> str | None:
    if draft_model:
        return draft_model.weights.file.path.name
    return model.draft.name if model.draft else None


@dataclass(frozen=True)
class _Sharing:
    """How the KV cache and the experts divide `room`. Other uses have `taken` RAM."""

    options: Options
    traits: Traits
    layers: Sequence[ExpertLayer]
    top_k: int
    room: int
    taken: int
    kv_share: int  # the most that a longer context may take for itself

    def choose(self, storages: Sequence[StoragePlan]) -> tuple[StoragePlan, ExpertMemory]:
        """The longest context that costs the experts little, or else the shortest."""
        *longer, shortest = storages
        all_experts = sum(layer.nbytes for layer in self.layers)
        size, bound = asked_bytes(self.options, self.traits, self.layers, self.top_k)
        asked = min(each for each in (size, bound, all_experts) if each is not None)
        spare = self.room - all_experts
        if asked == all_experts and (shortest.nbytes <= spare or not self.layers):
            fitting = (each for each in longer if each.nbytes <= min(spare, self.kv_share))
            return next(fitting, shortest), ExpertMemory()

        states = shortest.layout.state_bytes * (STEP_ROWS - 1)
        kept = min(states, int(self.room * _STATES_SHARE)) if size is None else 0
        return replace(self, room=self.room - kept)._with_cache(storages, asked, size is None)

    def _with_cache(
        self, storages: Sequence[StoragePlan], asked: int, is_automatic: bool
    ) -> tuple[StoragePlan, ExpertMemory]:
        *longer, shortest = storages
        if is_automatic:  # the KV cache needs one page of its own
            left = self.room - replace(shortest, pages=1).nbytes
            asked = min(asked, max(left, minimum_bytes(self.layers, self.top_k)))
        memory = divide_experts(
            self.options, self.traits, self.layers, self.top_k, asked, self.taken
        )
        for storage in longer:
            elastic = self._borrowing(storage, memory, _KEPT_CACHE_SHARE)
            if elastic and elastic.nbytes <= self.kv_share:
                return elastic, memory
        return self._borrowing(shortest, memory, 0) or shortest, memory

    def _borrowing(
        self, storage: StoragePlan, memory: ExpertMemory, kept_share: float
    ) -> StoragePlan | None:
        """With loans for the pages that do not fit beside the cache, if it can lend them."""
        page_bytes = storage.layout.page_bytes
        excess = storage.nbytes + total_bytes(memory.pools) - self.room
        excess += total_bytes(memory.homes) * self.traits.shares_host_memory
        if excess <= 0 or not page_bytes:
            return storage
        count = min(ceil_div(excess, page_bytes), storage.pages - 1)
        loans = plan_loans(memory.pools, self.top_k, page_bytes, kept_share)[:count]
        return replace(storage, loans=loans) if len(loans) == count else None


def _storages(model: Decoder, options: Options, kv_share: int) -> list[StoragePlan]:
    """The contexts to choose from, the longest first. Each has all of its pages to itself."""
    layout, trained, sessions = Layout(model), model.sizes.context, options.sessions

    def plan(context: int) -> StoragePlan:
        pages = ceil_div(context, PAGE_TOKENS) * (1 if options.one_context else sessions)
        return StoragePlan(layout, context, pages, sessions, slots=max(sessions, _SLOTS))

    if options.context != "auto":
        if int(options.context) > trained:
            raise InputError(
                f"The context is {options.context} tokens; this model was made for {trained} at "
                "most. Lower --context, or stretch the model's with --rope-scale."
            )
        return [plan(int(options.context))]
    usual = [plan(min(context, trained)) for context in _AUTO_CONTEXTS]
    least = next((each for each in usual if each.nbytes <= kv_share), usual[-1])
    contexts = {trained, *(1 << power for power in range(trained.bit_length()))}
    return [plan(each) for each in sorted(contexts, reverse=True) if each >= least.context]


def _limits(options: Options, traits: Traits, plan: MemoryPlan) -> Limits:
    batch = plan.batch_size
    if options.deterministic:  # only such steps and such chunks are the same in any company
        return Limits(step=FEW_TOKENS, short_span=FEW_TOKENS, batch=batch, chunk=batch)
    if not traits.gpu:
        return Limits(STEP_ROWS, FEW_TOKENS, batch, chunk=min(batch, _CPU_CHUNK))
    chunk = min(batch, _GPU_CHUNK) if plan.placement == "resident" else batch
    return Limits(STEP_ROWS, STEP_ROWS, batch, chunk)


def _rehearse(passes: Passes, batch_size: int, defers: bool) -> None:
    """Each regime's scratch grows with its rows, so the largest pass of each bounds it."""
    shapes = [Shape(rows, is_prompt=False) for rows in (1, FEW_TOKENS, STEP_ROWS)]
    if defers:
        shapes.append(Shape(FEW_TOKENS, is_prompt=False, defers=True))
    if batch_size > FEW_TOKENS:
        shapes.append(Shape(batch_size, is_prompt=True))
    scratch = passes.queue.scratch
    for shape in shapes:
        with scratch.scope():
            x = passes.forward(shape)
            if not passes.model.has_head:
                continue
            if not shape.is_prompt:
                x = scratch.take(x.shape)  # the wanted rows, side by side
            for rows in (1, FEW_TOKENS, STEP_ROWS, HEAD_ROWS):
                with scratch.scope():
                    logits = passes.head(x.rows(0, min(rows, len(x))))
                    if rows <= (1 if shape.is_prompt else STEP_ROWS):
                        sampling_scratch(passes.queue, logits)
    for rows in (1, FEW_TOKENS, STEP_ROWS) if passes.model.draft else ():
        with scratch.scope():
            passes.draft(Shape(rows, is_prompt=False, is_draft=True))
