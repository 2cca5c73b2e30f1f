"""Compiles a plan's kernels for a GPU that need not be there."""

from __future__ import annotations

from collections.abc import Mapping

from opgraph.errors import Error
from opgraph.plan import Plan
from runtime.gpu.build.builder import UNTIMED, Builder
from runtime.gpu.cuda.compiler import architecture, nvrtc_version
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.packing import packed
from runtime.gpu.problem.ranges import Ranges
from runtime.gpu.problem.varying import FIXED

# A usual card of each compute capability: its name, its multiprocessors, and the shared memory of a block.
CARDS = {
    "sm_80": ("NVIDIA A100", 108, 166912),
    "sm_86": ("NVIDIA A10", 72, 101376),
    "sm_89": ("NVIDIA L40S", 142, 101376),
    "sm_90": ("NVIDIA H100", 132, 232448),
    "sm_100": ("NVIDIA B200", 148, 232448),
    "sm_120": ("NVIDIA GeForce RTX 5090", 170, 101376),
}


def target_named(name: str) -> Target:
    if (card := CARDS.get(name := name.removesuffix("a"))) is None:
        raise Error(f"unknown target {name}", hint=f"the targets are {', '.join(CARDS)}")
    try:
        architecture(capability := int(name.removeprefix("sm_")))
    except (ImportError, RuntimeError):
        raise Error(
            "compiling for a GPU needs NVRTC", hint="install opgraph with its cuda13 or cuda12 extra"
        ) from None
    return Target(card[0], capability, *card[1:], nvrtc_version())


def compile_for(plan: Plan, target: Target, sizes: Mapping[str, tuple[int, int]]) -> None:
    """Adds to `plan.cache` all that an engine needs on such a GPU, for `sizes` or else for `plan.dims`."""
    ranges = Ranges(plan, sizes) if sizes else None
    dims, points = (ranges.dims, ranges.points) if ranges else (plan.dims, [FIXED])
    build = Builder(plan, dims, {}, points, packed(plan, target, ("cuda",))).untimed(target)
    for launch in (launch for program in build.programs for launch in program.launches):
        if launch.code_key(target) not in build.cache:
            launch.build_code(target)  # which says why it failed
    plan.cache.update(build.cache)


def forget_untimed(plan: Plan) -> None:
    """Has engines tune the plan, rather than take what `compile_for` chose."""
    for key in [key for key in plan.cache if key.startswith(UNTIMED)]:
        del plan.cache[key]
