"""Each tiling of the fused attention kernels, and cuDNN's SDPA, agrees with the baseline and the CPU."""

import pytest
from attention_cases import CASES, Case
from networks import assert_as_on_cpu, require_hopper

import opgraph
import runtime
from opgraph.probes import exposed
from opgraph.verify import judge_steps


def assert_right(case, kernel, **options):
    plan, inputs = exposed(opgraph.compile(case.graph())), case.inputs()
    engine = runtime.Engine(plan, "cuda", tune=False, **options)
    assert engine.explain()[-1].kernel.startswith(kernel)
    results = engine(inputs)
    assert all(report.ok for report in judge_steps(plan, inputs, results))
    if case.dtype == "i8":
        assert_as_on_cpu(plan, inputs, results)


TILINGS = [
    *((case, 64, False) for case in CASES),
    (CASES[0], 224, True),
    (Case("i8", 3, 100, 2, 64, mask="holes"), 128, True),
    (Case("i8", 9, 100, 1, 64, mask="padding"), 128, True),
    (Case("i8", 4, 40, 2, 32, keys=128, mask="padding"), 128, True),
]


@pytest.mark.parametrize(("case", "chunk", "kept"), TILINGS, ids=str)
def test_blocks_that_take_several_rounds(case, chunk, kept, monkeypatch):
    from runtime.gpu.cuda import attention

    monkeypatch.setattr(attention, "_tilings", lambda *_: [attention.Tiling(2, 3, chunk, 2, kept)])
    assert_right(case, "attention_")


@pytest.mark.parametrize(
    ("case", "warps", "chunk", "kept"),
    [
        (CASES[0], 4, 224, True),
        (CASES[0], 8, 224, False),
        (CASES[1], 4, 128, True),
        (Case("i8", 3, 70, 1, 128, keys=600, width=40, mask="holes"), 4, 608, False),
        (Case("i8", 3, 130, 2, 26, keys=20, mask="holes"), 4, 32, False),
    ],
    ids=str,
)
def test_on_wgmma(case, warps, chunk, kept, monkeypatch):
    from runtime.gpu.cuda import attention

    require_hopper()
    tiling = attention.Tiling(warps, 2, chunk, 1, kept, on_wgmma=True, ahead=1)
    monkeypatch.setattr(attention, "_tilings", lambda *_: [tiling])
    assert_right(case, "hopper_attention")


@pytest.mark.parametrize(
    "case", [Case("f16", 2, 197, 2, 64), Case("bf16", 1, 70, 3, 32, keys=90, causal=True)], ids=str
)
def test_cudnns_sdpa(case):
    assert_right(case, "sdpa", backends=["cudnn"])
