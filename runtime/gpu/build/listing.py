"""The frontend graph of each step, as text. Needs neither a GPU nor cuDNN."""

from __future__ import annotations

from opgraph.errors import printable
from opgraph.plan import Plan
from opgraph.plan.text import step_summary
from opgraph.steps import Attention, Norm, Product
from runtime.gpu.build.offers import offers
from runtime.gpu.cudnn.graphs import GraphSpec
from runtime.gpu.cudnn.launch import CudnnLaunch
from runtime.gpu.cudnn.library import DATA_TYPES
from runtime.gpu.problem.candidates import Candidate, Target
from runtime.gpu.problem.layout import lay_out


def listing(plan: Plan) -> str:
    """For each step, at `plan.dims`, the graph that cuDNN is asked for first."""
    lines = []
    for problem in lay_out(plan, plan.dims, {})[1]:
        lines.append(f"step {step_summary(plan, problem.step)}")
        found = (
            offers([problem], Target(), ("cudnn",))
            if isinstance(problem.step.head, Product | Attention | Norm)
            else []
        )
        candidate = next((c for c in found if isinstance(c, Candidate) and c.backend == "cudnn"), None)
        reasons = [
            f": {offer.reason}"
            for offer in found
            if not isinstance(offer, Candidate) and offer.backend == "cudnn"
        ]
        if candidate is None:
            lines.append(f"  not on cuDNN{reasons[0] if reasons else ': it is no conv or matmul'}")
        for launch in candidate.launches if candidate else ():
            if isinstance(launch, CudnnLaunch):
                lines += _graph_lines(launch.spec)
            else:
                lines.append(f"  our kernel {launch.kernel.name}")  # type: ignore[attr-defined]
        lines.append("")
    return "\n".join(map(printable, lines))


def _graph_lines(spec: GraphSpec) -> list[str]:
    lines = [
        f"  {t.name} = tensor({DATA_TYPES[t.dtype]}, dim={list(t.shape)}, stride={list(t.strides)})"
        for t in spec.tensors
    ]
    lines += [f"  {name} = {value:g}" for name, value in spec.scalars]
    for index, operation in enumerate(spec.operations):
        options = [
            f"{key}={list(value) if isinstance(value, tuple) else value}" for key, value in operation.options
        ]
        compute = DATA_TYPES["f32" if index else spec.accumulator]
        name = "y" if index == len(spec.operations) - 1 else f"t{index}"
        lines.append(
            f"  {name} = {operation.op}({', '.join([*operation.inputs, *options])}, compute={compute})"
        )
    return lines
