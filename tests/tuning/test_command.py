"""What `compat tune` is given, and what it tries."""

import json

import pytest
import torch

from compat._backends.kernels.configs import TILES, Variant
from compat._backends.tuning.candidates import Limits, first_round, neighbors
from compat._backends.tuning.workloads import workload_of
from compat._cli import main

FPROP = Variant("gemm", "tma", 2, 2048, 1536, k_last=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_vl_moe", "mixtral", "gpt_oss", "deepseek_v3", "llama4", "olmoe"]
)
def test_a_config_gives_the_sizes_of_the_models_own_experts(family, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    config = transformers.AutoConfig.for_model(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config.get_text_config())
    weight = next(p for name, p in model.named_parameters() if "experts.gate_up_proj" in name)
    workload = workload_of(str(tmp_path), 64, "bfloat16", None)
    k, n = workload.matrices[0]
    assert weight.shape == (workload.experts, *((n, k) if workload.k_last else (k, n)))
    assert workload.top_k == config.get_text_config().num_experts_per_tok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["8,64"], "is no shape"),
        (["8,64,0,2"], "is no shape"),
        (["2,64,64,4"], "cannot go to 4 of 2 experts"),
        (["Qwen/Qwen3-30B-A3B"], "nothing is downloaded"),
        (["dense.json"], "gives no number of experts"),
        (["text.json"], "is no JSON"),
        (["8,64,64", "--tokens", "0"], "whole number"),
        (["8,64,64"], "is not what `compat tune` writes. Delete it"),
    ],
)
def test_wrong_usage_leaves_the_file_alone(arguments, message, file, monkeypatch, capsys):
    monkeypatch.chdir(file.parent)
    file.with_name("dense.json").write_text(json.dumps({"hidden_size": 8, "intermediate_size": 8}))
    file.with_name("text.json").write_text("hidden_size: 8")
    file.write_text("{}")
    with pytest.raises(SystemExit, match="2"):
        main(["tune", *arguments])
    assert message in capsys.readouterr().err
    assert file.read_text() == "{}"


@pytest.mark.parametrize(
    ("row", "limits"),
    [
        (("gemm", "tma", ""), Limits(232448, 32)),
        (("gemm", "wide", "sm_90"), Limits(232448, 32)),
        (("gemm", "wide", "gfx950"), Limits(163840, 64)),
        (("gemm", "wide", "gfx942"), Limits(65536, 64)),
    ],
)
def test_two_rounds_can_reach_the_tables_configs(row, limits):
    variant = FPROP._replace(access=row[1])
    first = first_round(variant, limits)
    reached = [*first, *(other for c in first for other in neighbors(c, variant, limits))]
    wanted = TILES[row]
    assert wanted._replace(epilogue_n=min(wanted.epilogue_n, wanted.block_n)) in reached
    assert len(first) <= 12
