"""The search: many workers compile candidates, and one checks and times them.

A variant's candidates race against its default. The leader's neighbors follow, and the winner is
kept if it also compiles in the other ops that share the variant, such as those with LoRA.
"""

import math
import os
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from compat._backends.grouped_gemm.dispatch import BUILT_IN
from compat._backends.kernels import configs, tuned
from compat._backends.kernels.configs import TileConfig, Variant
from compat._backends.tuning import candidates, trials
from compat._backends.tuning.workers import Failed, OutOfTime, Worker
from compat._backends.tuning.workloads import Workload

NOISE = 1.03
_SYNC_COST = 1.1  # a backend that waits for the GPU also stops the host from running ahead
_MAX_COMPILERS = 14
_CONTEXT_BYTES = 2**30
# In seconds: the limits of one call, how long a round waits for its last few compiles, and the
# time that must be left to start another round.
_SLOW_CALL, _CALL, _PATIENCE, _ROUND = 120, 30, 8, 25

_Name = TypeVar("_Name")
_Job = tuple[Workload, Variant, TileConfig]


class Outcome(NamedTuple):
    subject: str
    choice: str
    ms: float
    default_ms: float | None  # None if the default failed
    candidates: int  # that were timed


class Drop(NamedTuple):
    subject: str
    candidate: str
    reason: str


@dataclass
class Result:
    machine: tuned.Entry = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    dropped: list[Drop] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    is_complete: bool = True  # the time was enough for every candidate


def tune(
    workloads: Sequence[Workload],
    seconds: float,
    say: Callable[[str], object],
    setup: Callable[[], object] = trials.synchronize,
) -> Result:
    """Adds each stage's winners to the file as it ends. `setup` runs first in each worker."""
    tuned.machines()  # raises now for a file that could not be added to
    deadline, result = time.monotonic() + seconds, Result()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ExitStack() as stack:
        workers = []
        for _ in range(1 + min(max((cores or 1) - 1, 1), _MAX_COMPILERS)):
            workers.append(Worker(deadline, setup, trials.synchronize))
            stack.callback(workers[-1].stop)
        pool = ThreadPoolExecutor(len(workers) - 1)
        stack.callback(pool.shutdown, cancel_futures=True)
        for worker in workers:
            stack.callback(worker.interrupt)
        try:
            _Search(workers, pool, deadline, result, say).run(workloads)
        except OutOfTime:
            result.is_complete = False
        except Failed as error:
            result.problems.append(f"No candidate could start: {error}. `compat doctor` says more.")
    if not result.outcomes and not result.problems:
        remedy = "See why they were dropped" if result.is_complete else "Allow more time"
        result.problems.append(f"No candidate was timed. {remedy}.")
    return result


class _Search:
    def __init__(
        self,
        workers: list[Worker],
        pool: ThreadPoolExecutor,
        deadline: float,
        result: Result,
        say: Callable[[str], object],
    ) -> None:
        self.timer, *self.compilers = workers
        self.pool, self.deadline, self.result, self.say = pool, deadline, result, say
        self.idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self.compiled: dict[_Job, bool] = {}  # False if it failed
        self.checked: dict[_Job, bool] = {}
        # The workloads that launch each variant. It is timed in the first.
        self.sites: dict[Variant, list[Workload]] = {}
        self.unloadable: set[Workload] = set()
        self.machine = self.timer.call(_SLOW_CALL, trials.survey)
        result.machine = self.machine.names

    def run(self, workloads: Sequence[Workload]) -> None:
        # A compiler holds a stand-in's weights and gradients. Half of the memory is the timer's.
        weights = max(sum(k * n for k, n in workload.matrices) for workload in workloads)
        room = self.machine.free_memory // 2
        count = max(room // (_CONTEXT_BYTES + 8 * trials.STAND_IN_EXPERTS * weights), 1)
        for worker in self.compilers[:count]:
            self.idle.put(worker)
        self.say(f"{self.machine.names['gpu']}: {self.idle.qsize()} workers compile")

        self.tune_tiles(workloads)
        for projection in dict.fromkeys(p for w in workloads for p in w.projections):
            self.tune_backends(projection)
        self.tune_tiles([w._replace(k_last=not w.k_last) for w in workloads if not w.format])

    def tune_tiles(self, workloads: Sequence[Workload]) -> None:
        limits, variants = self.machine.limits, self.discover(workloads)
        if not variants:
            return
        earlier = tuned.read(self.machine.names).tiles
        entrants = {}
        for variant in variants:
            entry = earlier.get(tuned.key_of(variant))
            kept = [TileConfig(**entry)] if entry else []
            entrants[variant] = [*kept, *candidates.first_round(variant, limits)]
        times: dict[Variant, dict[TileConfig, float]] = {variant: {} for variant in variants}
        for turn in range(3):
            self.compile(self.jobs(entrants), share=0.35 if turn else 0.5)
            moved = {}
            with self.timing_for(share=0.65):  # the rest is for `keep_winners`
                for variant, entered in entrants.items():
                    before = sorted(times[variant], key=times[variant].__getitem__)[:2]
                    now = times[variant] = self.race(variant, before + entered) or times[variant]
                    best = min(now, key=now.__getitem__, default=None)
                    if best and (not before or now.get(before[0], math.inf) > NOISE * now[best]):
                        moved[variant] = candidates.neighbors(best, variant, limits)
            self.say(f"Timed {sum(map(bool, times.values()))} of {len(times)} GEMMs and wgrads")
            entrants = moved
            if not moved or self.deadline - time.monotonic() < _ROUND:
                self.result.is_complete &= not moved
                break
        self.keep_winners(times)

    def discover(self, workloads: Sequence[Workload]) -> list[Variant]:
        """The variants that no earlier stage has had."""
        blocks = [workload for workload in workloads if workload.op == "moe_mlp"]
        timed = [*blocks, *(p for workload in workloads for p in workload.projections)]
        others = [b._replace(op=op, has_lora=True) for b in blocks for op in (b.op, "grouped_mlp")]
        found: dict[Variant, list[Workload]] = defaultdict(list)
        for workload in dict.fromkeys(timed + others):
            with suppress(Failed):
                for variant in self.attempt(workload, "", _SLOW_CALL, trials.launched, workload):
                    found[variant].append(workload)
        new = [v for v, sites in found.items() if v not in self.sites and not sites[0].has_lora]
        self.sites |= found
        return new

    def jobs(self, entrants: Mapping[Variant, Sequence[TileConfig]]) -> list[_Job]:
        """The defaults, which every step needs, and then each variant's next likeliest in turn."""
        jobs = [(w, v, self.default(v)) for v in entrants for w in self.sites[v] if not w.has_lora]
        for rank in range(max(map(len, entrants.values()))):
            jobs += [(self.sites[v][0], v, c[rank]) for v, c in entrants.items() if rank < len(c)]
        return jobs

    def compile(self, jobs: Iterable[_Job], share: float) -> None:
        """Within that share of the time left. The timer gets ready meanwhile."""
        # Variants that differ only in size are mostly one kernel, so one worker takes them all.
        batches: dict[Any, list[_Job]] = defaultdict(list)
        new = [job for job in dict.fromkeys(jobs) if job not in self.compiled]
        for job in new:
            workload, variant, config = job
            batches[workload.op, workload.has_lora, variant._replace(k=0, n=0), config].append(job)
        if not new:
            return
        until = self.until(share)
        pending = {self.pool.submit(self.compile_batch, batch) for batch in batches.values()}
        if not self.checked:
            self.load(new[0][0])
        while pending and (left := until - time.monotonic()) > 0:
            are_last = len(pending) <= len(batches) / 8
            timeout = min(left, _PATIENCE) if are_last else left
            done, pending = wait(pending, timeout, FIRST_COMPLETED)
            if not done:
                break
        for future in pending:
            self.result.is_complete &= not future.cancel()
        states = [self.compiled.get(job) for job in new]
        counts = f"{states.count(False)} failed, {states.count(None)} unfinished"
        self.say(f"Compiled {states.count(True)} of {len(new)} kernels: {counts}")

    def compile_batch(self, batch: list[_Job]) -> None:
        worker = self.idle.get()
        try:
            for job in batch:
                try:
                    worker.call(_SLOW_CALL, trials.compile_kernel, *job)
                    self.compiled[job] = True
                except Failed as error:
                    self.compiled[job] = False
                    self.drop(job[1], job[2], error)
        finally:
            self.idle.put(worker)

    @contextmanager
    def timing_for(self, share: float) -> Iterator[None]:
        """Ends the block once it has taken that share of the time left."""
        self.timer.deadline = self.until(share)
        try:
            yield
        except OutOfTime:
            self.result.is_complete = False
        finally:
            self.timer.deadline = self.deadline

    def race(self, variant: Variant, entrants: Sequence[TileConfig]) -> dict[TileConfig, float]:
        """The times of the default and of those that are compiled and right."""
        workload, default, sound = self.sites[variant][0], self.default(variant), []
        for config in dict.fromkeys((default, *entrants)):
            job = (workload, variant, config)
            if job not in self.checked and self.compiled.get(job, config == default):
                self.checked[job] = False
                with suppress(Failed):
                    if self.load(workload):
                        self.attempt(variant, config, _CALL, trials.check_config, *job)
                        self.checked[job] = True
            sound += [config] * self.checked.get(job, False)
        return self.timed(workload, variant, partial(trials.time_configs, workload, variant), sound)

    def timed(
        self,
        workload: Workload,
        subject: Variant | Workload,
        time_all: Callable[[Sequence[_Name]], dict[_Name, float]],
        names: Sequence[_Name],
    ) -> dict[_Name, float]:
        """If one of them fails only now, each is timed beside the first, to drop only that one."""
        if not names or not self.load(workload):
            return {}
        with suppress(Failed):
            return self.timer.call(2 * _CALL, time_all, names)
        times: dict[_Name, float] = {}
        for name in names:
            first = next(iter(times), name)
            with suppress(Failed):
                if self.load(workload):
                    pair = self.attempt(subject, name, _CALL, time_all, [first, name])
                    times[name] = pair[name] * times.get(first, pair[first]) / pair[first]
        return times

    def keep_winners(self, times: Mapping[Variant, Mapping[TileConfig, float]]) -> None:
        finalists = {v: _ahead_of(self.default(v), t)[:2] for v, t in times.items()}
        jobs = [(w, v, c[i]) for i in (0, 1) for v, c in finalists.items() if i < len(c)
                for w in self.sites[v]]  # fmt: skip
        self.compile(jobs, share=0.95)
        changes: dict[tuned.Key, tuned.Entry | None] = {}
        for variant, timed in times.items():
            default, sites = self.default(variant), self.sites[variant]
            states = {c: [self.compiled.get((w, variant, c)) for w in sites] for c in timed}
            winner = next((c for c in finalists[variant] if all(states[c])), default)
            if winner == default and any(None in states[c] for c in finalists[variant]):
                self.result.is_complete = False
            elif winner in timed:
                if winner != default or len(timed) > 1:
                    entry = {name: getattr(winner, name) for name in tuned.CONFIG}
                    changes[tuned.key_of(variant)] = None if winner == default else entry
                count = sum(is_right for job, is_right in self.checked.items() if job[1] == variant)
                self.report(variant, winner, default, timed, count)
        if changes:
            tuned.update(self.machine.names, "tiles", changes)

    def tune_backends(self, workload: Workload) -> None:
        syncs: dict[str, bool] = {}
        for name in BUILT_IN:
            with suppress(Failed):
                if self.load(workload):
                    check = partial(trials.check_backend, workload, name)
                    if (answer := self.attempt(workload, name, 2 * _CALL, check)) is not None:
                        syncs[name] = answer
        times = self.timed(workload, workload, partial(trials.time_backends, workload), [*syncs])
        with suppress(Failed):
            if times:
                default = self.attempt(workload, "auto", _CALL, trials.default_backend, workload)
                costs = {
                    name: ms * (_SYNC_COST if syncs[name] else 1) for name, ms in times.items()
                }
                winner = (*_ahead_of(default, costs), default)[0]
                rows = 2 ** round(math.log2(workload.rows))
                sizes = (workload.experts, workload.k, workload.n, rows)
                key = (workload.dtype, workload.format, *sizes)
                tuned.update(self.machine.names, "backends", {key: {"backend": winner}})
                self.report(workload, winner, default, times, len(times))
        self.say(f"Timed {', '.join(times) or 'no backend'} for {_name(workload)}")

    def load(self, workload: Workload) -> bool:
        if workload not in self.unloadable:
            try:
                self.timer.call(_SLOW_CALL, trials.load, workload)
            except Failed as error:
                self.unloadable.add(workload)
                self.result.problems.append(
                    f"{_name(workload)} cannot run: {error}. If it is too large, give fewer "
                    "tokens, or a shape with only the experts that one GPU holds."
                )
        return workload not in self.unloadable

    def attempt(
        self, subject: Any, candidate: Any, timeout: float, call: Callable[..., _Name], *args: Any
    ) -> _Name:
        try:
            return self.timer.call(timeout, call, *args)
        except Failed as error:
            self.drop(subject, candidate, error)
            raise

    def drop(self, subject: Any, candidate: Any, error: Failed) -> None:
        self.result.dropped.append(Drop(_name(subject), _name(candidate), str(error)))

    def report(
        self, subject: Any, winner: Any, default: Any, times: Mapping[Any, float], count: int
    ) -> None:
        choice = _name(winner) + " (default)" * (winner == default)
        outcome = Outcome(_name(subject), choice, times[winner], times.get(default), count)
        self.result.outcomes.append(outcome)

    def default(self, variant: Variant) -> TileConfig:
        return configs.default(self.machine.gpu, variant)

    def until(self, share: float) -> float:
        return time.monotonic() + share * (self.deadline - time.monotonic())


def _ahead_of(default: Any, times: Mapping[_Name, float]) -> list[_Name]:
    """Those that beat the default by more than noise, the fastest first."""
    bar = times.get(default, math.inf) / NOISE
    return sorted((name for name in times if times[name] < bar), key=times.__getitem__)


def _name(thing: Variant | Workload | TileConfig | str) -> str:
    if isinstance(thing, Variant):
        flags = ("k_last" * thing.k_last, thing.pairing, "few_rows" * thing.few_rows)
        return " ".join(filter(None, (thing.kernel, thing.access, f"{thing.k}x{thing.n}", *flags)))
    if isinstance(thing, Workload):
        return f"{thing.op} {thing.experts}x{thing.k}x{thing.n}, {thing.rows} rows"
    if isinstance(thing, TileConfig):
        return (
            f"{thing.block_m}x{thing.block_n}x{thing.block_k} warps={thing.num_warps} stages="
            f"{thing.num_stages} programs={thing.programs_per_unit} epilogue={thing.epilogue_n}"
        )
    return thing
