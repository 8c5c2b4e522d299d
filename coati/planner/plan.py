"""Add up what each model keeps on a device, and what each stage of a step holds on top of that."""

import math
from dataclasses import dataclass, field, replace

from coati.distributed.world import World
from coati.models.network import may_share_prefixes
from coati.planner import footprints
from coati.planner.host import PROCESS_BYTES, HostMemory, loading_bytes
from coati.planner.images import NO_IMAGES, RowImages
from coati.planner.limits import BLOCK, CPU_CACHE_BYTES, GROWTH, LASTING_SHARE, MOST_LOGITS, ROOMY_SHARE
from coati.planner.shape import Pass, PlannedModel, Shape
from coati.prefixes import SHORTEST_SHARED
from coati.strategies import StrategyOptions
from coati.strategies.compute import Compute, token_budget
from coati.strategies.cutting import BORROWED_COST
from coati.strategies.precision import DTYPES
from coati.strategies.quantization import check_unsharded
from coati.strategies.registry import choose_strategy

GIB = 2**30
LOGIT_BYTES = 22  # the sampler holds a step's logits in half precision, and five fp32 tensors of their shape


@dataclass(frozen=True)
class Rows:
    """What one rank works on. All rows are taken to be as long as the flags allow."""

    length: int
    scored: int  # tokens in a row that go through the output head
    batch: int  # rows that may share a pass
    batches: int = 1  # in an optimizer step
    group: int = 1  # rows that always share a pass
    generated: int = 0  # rows in an episode
    siblings: int = 1  # of them have the same prompt


@dataclass(frozen=True)
class TrainingJob:
    models: tuple[PlannedModel, ...]
    rows: Rows
    world: World
    memory: float  # bytes of each device
    ptx: Rows | None = None
    generates: bool = True  # on these devices, with the first model
    vllm_share: float | None = None  # of a device, if that is done by vLLM
    tensor_parallel: int = 1
    vllm_sleeps: bool = False  # beside a trainer, it keeps its weights in host memory between its turns
    ranks_per_host: int = 1
    host_memory: float = math.inf  # bytes of each host
    images: RowImages = NO_IMAGES

    @property
    def usable(self) -> float:
        """A GPU loses some to CUDA's context, to NCCL, and to the gaps between tensors."""
        return 0.95 * self.memory - GIB if self.world.device.type == "cuda" else self.memory


@dataclass(frozen=True)
class Flags:
    """Those that decide memory, but not how much is trained on."""

    strategy: str | None
    precision: str  # never auto
    micro_batch_tokens: int | None
    grad_checkpoint: bool
    generation: str
    frozen_models: str
    offload: bool
    lora_rank: int
    quantize: str | None
    rm_quantize: str | None = None
    teacher_quantize: str | None = None


@dataclass(frozen=True)
class StageMemory:
    """Bytes on a device at the stage's fullest moment."""

    models: float  # all of them, as they are between steps
    gradients: float = 0
    copies: float = 0  # of weights and gradients: gathered, rounded, or on their way
    cache: float = 0
    activations: float = 0
    logits: float = 0

    @property
    def total(self) -> float:
        return sum(vars(self).values())


@dataclass
class Plan:
    job: TrainingJob
    flags: Flags  # with nothing left open
    shapes: dict[str, Shape] = field(default_factory=dict)
    models: dict[str, footprints.Footprint] = field(default_factory=dict)
    stages: dict[str, StageMemory] = field(default_factory=dict)
    on_host: HostMemory = field(default=HostMemory(0, 0, 0, 0))

    @property
    def resting(self) -> float:
        return sum(model.resting for model in self.models.values())

    @property
    def host(self) -> float:
        """Offloaded bytes, for each rank."""
        return sum(model.host for model in self.models.values())

    @property
    def peak(self) -> float:
        on_cpu = self.job.world.device.type == "cpu"
        return max(stage.total for stage in self.stages.values()) + self.host * on_cpu

    @property
    def fits(self) -> bool:
        return self.peak <= self.job.usable and self.on_host.total <= self.job.host_memory

    @property
    def least(self) -> float:
        """What a device must hold however short the rows are: the models, and the gradients of one."""
        gradients = max(model.gradients - model.standing for model in self.models.values())
        return self.resting + gradients + self.host * (self.job.world.device.type == "cpu")


def estimate(job: TrainingJob, flags: Flags) -> Plan:
    strategy, options = choose_strategy(flags.strategy, job.world, StrategyOptions(offload=flags.offload))
    budget = token_budget(flags.micro_batch_tokens, job.world.device)
    compute = Compute(job.world, DTYPES[flags.precision], budget, options.offload, flags.generation)
    plan = Plan(job, replace(flags, strategy=strategy.name, micro_batch_tokens=budget, offload=options.offload))
    # Under LoRA, the reference is the actor with its adapters off.
    first = job.models[0]
    shares_reference = first.name == "actor" and first.tuning_at(flags.lora_rank).base_is_reference(first.source)
    for model in (model for model in job.models if model.name != "reference" or not shares_reference):
        quantize = flags.rm_quantize if model.role == "scorer" and not model.trained else flags.quantize
        if model.name == "teacher":
            quantize = flags.teacher_quantize or quantize
        if model.name == "rollout":
            shape = plan.shapes[model.name] = model.shape(0, None)
            whole = footprints.frozen(shape.weights, compute, "replicate")
            plan.models[model.name] = replace(whole, weights=whole.weights / job.tensor_parallel)
            continue
        if model.role == "tower":  # no engine shards, moves or quantizes it
            shape = plan.shapes[model.name] = model.shape(0, None)
            plan.models[model.name] = footprints.frozen(shape.weights, compute, "replicate")
            continue
        if quantize:
            check_unsharded(strategy.name, flags.frozen_models, frozen=not model.trained)
        shape = plan.shapes[model.name] = model.shape(flags.lora_rank, quantize)
        plan.models[model.name] = (
            footprints.trained(shape.weights, compute, strategy)
            if model.trained
            else footprints.frozen(shape.weights, compute, flags.frozen_models)
        )
    if job.rows.generated and job.generates:
        plan.stages["generate"] = (_in_vllm if job.vllm_share else _generating)(plan, compute, job.models[0].name)
    if job.rows.generated and "rollout" not in plan.models:
        scoring = [model.name for model in job.models if model.name in plan.models and model.role != "tower"]
        plan.stages["score"] = _fullest([_scoring(plan, compute, name) for name in scoring])
    for model in filter(lambda model: model.trained, job.models):
        kinds = [job.rows, job.ptx] if job.ptx and model.role == "actor" else [job.rows]
        moments = [moment for rows in kinds for moment in _updating(plan, compute, model.name, rows, len(kinds) > 1)]
        plan.stages[f"update {model.name}"] = _fullest(moments)
    if "generate" in plan.stages and not job.vllm_share and job.world.device.type == "cuda":
        _keep_for_graphs(plan)
    if encoding := [_encoding(plan, compute, model.name) for model in job.models if model.role == "tower"]:
        plan.stages["encode images"] = _fullest(encoding)
    plan.on_host = _on_host(plan, compute, strategy.loads_once)
    return plan


def _on_host(plan: Plan, compute: Compute, loads_once: bool) -> HostMemory:
    job, ranks = plan.job, plan.job.ranks_per_host
    loading = max(
        loading_bytes(model, plan.shapes[model.name], ranks, 1 if loads_once else ranks)
        for model in job.models
        if model.name in plan.shapes
    )
    engines, vllm = ranks // job.tensor_parallel * bool(job.generates and job.vllm_share), 0.0
    if engines:  # a twin of the actor; vLLM's own weights while it sleeps; the shared memory that its ranks read
        copies = 1 + job.vllm_sleeps + (job.tensor_parallel > 1)
        vllm = engines * copies * plan.shapes[job.models[0].name].parameters * compute.dtype.itemsize
    processes = (ranks + engines * job.vllm_sleeps) * PROCESS_BYTES * (job.world.device.type == "cuda")
    token_bytes = plan.shapes[job.models[0].name].block.width * compute.dtype.itemsize
    features = sum(job.images.cached_bytes(token_bytes) for model in job.models if model.role == "tower")
    return HostMemory(ranks * plan.host, vllm, loading, processes + ranks * features)


def _keep_for_graphs(plan: Plan) -> None:
    """Where memory is to spare, the cache and the rounded weights stay through the other stages."""
    first, generate, memory = plan.job.models[0], plan.stages["generate"], plan.job.memory
    copies = 0 if plan.models[first.name].sharded else generate.copies
    spare = min(LASTING_SHARE * memory, ROOMY_SHARE * memory - plan.peak)
    if may_share_prefixes(first.source) and math.isfinite(memory) and generate.cache + copies <= spare:
        for name, stage in plan.stages.items():
            if stage is not generate:
                plan.stages[name] = replace(stage, copies=stage.copies + copies, cache=generate.cache)


def _fullest(stages: list[StageMemory]) -> StageMemory:
    return max(stages, key=lambda stage: stage.total)


def _row_costs(plan: Plan, name: str, rows: Rows) -> tuple[float, float]:
    """The least and the most of the budget that a row takes. Only a whole episode is sure to hold all siblings."""
    source = next((model.source for model in plan.job.models if model.name == name), plan.job.models[0].source)
    prompt = rows.length - rows.scored
    borrowed = prompt * (1 - 1 / rows.siblings) if prompt >= SHORTEST_SHARED and may_share_prefixes(source) else 0
    least = rows.length - borrowed * (1 - BORROWED_COST)
    return least, least if rows.batch >= rows.generated else rows.length


def _pass(plan: Plan, compute: Compute, name: str, rows: Rows) -> Pass:
    least, most = _row_costs(plan, name, rows)
    budget = max(compute.micro_batch_tokens, rows.group * rows.length)
    tokens = min(int(rows.batch * most), budget)
    scored = max(1, int(min(rows.batch, budget / least) * rows.scored))
    return Pass(plan.shapes[name], compute, plan.models[name].in_fp32, tokens, scored, rows.length)


def _generating(plan: Plan, compute: Compute, name: str) -> StageMemory:
    """The cache holds a group's prompt once. Rows wait where it would take over half of the free memory."""
    rows, shape, model, size = plan.job.rows, plan.shapes[name], plan.models[name], compute.dtype.itemsize
    prompt, on_cpu = rows.length - rows.scored, plan.job.world.device.type == "cpu"
    prefill = _pass(plan, compute, name, Rows(prompt, 1, math.ceil(rows.generated / rows.siblings)))
    free = plan.job.usable - plan.resting
    copies = prefill.rounded() + size * shape.head * (prefill.rounded() > 0 and not shape.adapted)
    if model.sharded:
        copy = size * (shape.weights.trainable + shape.weights.frozen)
        takes_copy = compute.generation == "copy" or (compute.generation == "auto" and 2 * copy < free)
        copies = copy if takes_copy else model.gathered
    row, room = float(rows.length * prefill.cache_per_token()), CPU_CACHE_BYTES if on_cpu else (free - copies) / 2
    batch = max(1, min(rows.generated, MOST_LOGITS["cpu" if on_cpu else "cuda"] // shape.vocabulary))
    wanted = batch * row
    if may_share_prefixes(plan.job.models[0].source):  # the fast route, whose cache is in fp32 on a CPU
        row *= 4 / size if on_cpu else 1
        wanted = GROWTH * batch * row * (prompt / rows.siblings + rows.scored + BLOCK / 2) / rows.length
    cache = max(row, min(wanted, room))
    batch = math.ceil(batch * min(1, GROWTH * cache / wanted))
    prefill = replace(prefill, tokens=min(prefill.tokens, batch * prefill.length))
    held = StageMemory(plan.resting, copies=copies, cache=cache)
    logits = batch * shape.vocabulary * LOGIT_BYTES
    return _fullest([replace(held, activations=prefill.scoring()), replace(held, logits=logits)])


def _in_vllm(plan: Plan, compute: Compute, name: str) -> StageMemory:
    """vLLM fills its share with cache. A share that is too small for its weights and one row counts as not fitting."""
    job, weights = plan.job, plan.shapes[name].parameters * compute.dtype.itemsize / plan.job.tensor_parallel
    row = job.rows.length * _pass(plan, compute, name, job.rows).cache_per_token() / job.tensor_parallel
    cache = (job.vllm_share or 0) * job.memory - weights if math.isfinite(job.memory) else row
    return StageMemory(plan.resting, copies=weights * (name != "rollout"), cache=cache if cache >= row else job.memory)


def _scoring(plan: Plan, compute: Compute, name: str) -> StageMemory:
    one = _pass(plan, compute, name, replace(plan.job.rows, batch=plan.job.rows.generated))
    held = StageMemory(plan.resting, copies=plan.models[name].gathered)
    return _fullest([replace(held, activations=one.scoring()), replace(held, logits=one.logits(training=False))])


def _encoding(plan: Plan, compute: Compute, name: str) -> StageMemory:
    """A frozen tower encodes one image at a time, at the start of whichever pass first meets it."""
    patches = plan.job.images.most_patches
    activations = Pass(plan.shapes[name], compute, False, patches, 0, patches).scoring()
    if plan.job.rows.generated:
        held = plan.stages.get("generate", StageMemory(plan.resting))
        return replace(held, activations=activations, logits=0)
    gradients = max(model.gradients - model.standing for model in plan.models.values())
    return StageMemory(plan.resting, gradients, activations=activations)


def _kept_by_tower(plan: Plan, one: Pass, rows: Rows) -> float:
    """A trained tower keeps its activations for all the different images of a pass."""
    if one.shape.tower is None or not plan.job.images.count:
        return 0
    sharing = rows.group * (rows.siblings if rows.batch >= rows.generated else 1)
    patches = plan.job.images.patches * math.ceil(one.scored / rows.scored / sharing)
    tower = replace(one, shape=one.shape.tower, tokens=patches, scored=0)
    again = plan.flags.grad_checkpoint
    return tower.kept(again) + tower.working(again) + tower.rounded() * (not again)


def _updating(plan: Plan, compute: Compute, name: str, rows: Rows, has_other_rows: bool) -> list[StageMemory]:
    """The backward pass in the head, in the last block and at its end; then the optimizer's step."""
    model, one, again = plan.models[name], _pass(plan, compute, name, rows), plan.flags.grad_checkpoint
    accumulates = has_other_rows or one.tokens < rows.batches * int(rows.batch * _row_costs(plan, name, rows)[1])
    gradients, kept = model.gradients - model.standing, one.kept(again) + _kept_by_tower(plan, one, rows)
    held = StageMemory(plan.resting, gradients * accumulates, model.gathered + one.rounded(), activations=kept)
    head = one.head_gradient()
    waiting = head * (one.shape.tied or not accumulates)  # a tied head's waits for the embeddings' own
    return [
        replace(held, gradients=held.gradients + head, logits=one.logits(training=True)),
        replace(
            held,
            gradients=held.gradients + waiting,
            copies=model.gathered + one.rounded() * (not again),
            activations=kept + one.working(again),
        ),
        StageMemory(
            plan.resting,
            gradients,
            model.gathered + model.reducing * (accumulates or not model.in_fp32) + head * one.shape.tied,
            activations=one.working(again) + (kept / one.shape.layers),
        ),
        StageMemory(plan.resting, gradients, model.stepping),
    ]
