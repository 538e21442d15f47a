"""The search and its workers, in real processes."""

import json
import multiprocessing
import os
import time
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

import compat
from compat._backends import problem
from compat._backends.kernels import configs, tuned
from compat._backends.kernels.configs import TileConfig
from compat._backends.kernels.launch import Launch
from compat._backends.tuning import candidates, search, trials
from compat._backends.tuning.steps import Step
from compat._backends.tuning.workers import Failed, Worker
from compat._backends.tuning.workloads import Workload
from compat._cli import main

DEVICE = problem.device_at(0 if torch.cuda.is_available() else -1)
TINY = Workload("grouped_mm", 2, 32, 16, 1, 8, "float16", "fp8")
GOOD, IDLE, CRASHES, RAISES = (TileConfig(64, 32, 32, 4, stages) for stages in (2, 3, 4, 5))


def sabotage():
    """In each worker: the default is slow, and three candidates fail, each in its own way."""
    launch = Launch.__call__

    def call(self, *operands):
        if self._config == CRASHES:
            os.abort()
        if self._config == RAISES:
            raise RuntimeError("out of shared memory")
        if self._config != IDLE:
            time.sleep(0 if self._config == GOOD else 0.3)
            launch(self, *operands)

    Launch.__call__ = call
    trials._MAX_ROUNDS = 1


@pytest.mark.slow
def test_only_a_candidate_that_is_right_and_faster_is_kept(monkeypatch):
    monkeypatch.setattr(candidates, "first_round", lambda *_: [CRASHES, GOOD, IDLE, RAISES])
    monkeypatch.setattr(candidates, "neighbors", lambda *_: [])
    monkeypatch.setattr(search, "_MAX_COMPILERS", 1)
    result = search.tune([TINY], 200, print, sabotage)

    assert (result.problems, result.is_complete) == ([], True)
    for stages, reason in {3: "wrong result", 4: "crashed", 5: "out of shared memory"}.items():
        reasons = [drop.reason for drop in result.dropped if f"stages={stages}" in drop.candidate]
        assert [reason in text for text in reasons] == [True, True]  # fprop and dgrad
    gpu = problem.gpu_at(DEVICE)
    assert [configs.choose(gpu, variant) for variant in trials.launched(TINY)] == [GOOD, GOOD]
    assert list(tuned.for_gpu(gpu).backends) == [("float16", "fp8", 2, 32, 16, 8)]


@pytest.mark.slow
def test_the_time_limit_holds_when_every_worker_hangs(file):
    result = search.tune([TINY], 2, print, partial(time.sleep, 3600))
    assert (result.is_complete, file.exists()) == (False, False)
    assert "Allow more time" in result.problems[0]
    assert not multiprocessing.active_children()


@pytest.mark.slow
def test_a_worker_is_replaced_after_a_hang_and_kept_after_an_error():
    worker = Worker(time.monotonic() + 100, int, int)
    try:
        first = worker.call(50, os.getpid)
        with pytest.raises(Failed, match="ValueError"):
            worker.call(50, int, "x")
        assert worker.call(50, os.getpid) == first
        with pytest.raises(Failed, match="hung"):
            worker.call(0.1, time.sleep, 3600)
        assert worker.call(50, os.getpid) != first
    finally:
        worker.stop()


@pytest.mark.parametrize("pairing", ["halves", "interleaved", "none"])
@pytest.mark.parametrize("op", ["moe_mlp", "grouped_mlp", "grouped_mm"])
def test_the_check_passes_torch_and_notices_one_wrong_row(op, pairing):
    step = Step(Workload(op, 4, 32, 16, 2, 24, pairing=pairing), DEVICE)
    step.check(results := step("torch"))
    for index, result in enumerate(results):
        wrong = result.clone()
        is_probs = result.shape == step.probs.shape  # which are checked as one row
        wrong[slice(8) if is_probs else (1,) * (wrong.ndim - 1)] = 0
        with pytest.raises(ValueError, match=f"output {index}"):
            step.check([*results[:index], wrong, *results[index + 1 :]])


def test_a_block_has_four_gemms_and_two_wgrads_unless_it_is_frozen():
    block = Workload("moe_mlp", 8, 64, 48, 2, 512, "float16")
    sizes = [(v.kernel, v.k, v.n) for v in trials.launched(block)]
    gemms = [("gemm", 64, 96), ("gemm", 48, 64), ("gemm", 64, 48), ("gemm", 96, 64)]
    assert sorted(sizes) == sorted([*gemms, ("wgrad", 64, 48), ("wgrad", 96, 64)])
    assert [(v.kernel, v.k, v.n) for v in trials.launched(block._replace(has_lora=True))] == gemms


@pytest.mark.gpu
def test_the_command_times_a_shape_and_auto_follows(file, monkeypatch, capsys):
    monkeypatch.setattr(candidates, "first_round", lambda *_: [TileConfig(64, 64, 64, 4, 2)])
    monkeypatch.setattr(candidates, "neighbors", lambda *_: [])
    monkeypatch.setattr(search, "_MAX_COMPILERS", 3)
    assert main(["tune", "4,256,512", "--tokens", "1024", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["dropped"], report["path"]) == ([], str(file))
    assert all(result["candidates"] >= 2 for result in report["results"])

    (entry,) = json.loads(file.read_text())["machines"][0]["backends"]
    step = Step(Workload("grouped_mm", 4, 256, 512, 1, 1024), DEVICE)
    explanation = compat.explain_grouped_mm(step.x, step.weights[0], step.offs)
    assert (explanation.backend, str(file) in explanation.reason) == (entry["backend"], True)
    step.check(step("auto"))
