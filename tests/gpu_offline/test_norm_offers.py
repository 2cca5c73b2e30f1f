"""Which norms keep their result out of memory, and which cuDNN may run. Neither needs a GPU."""

import pytest
from networks import plan_of
from row_cases import after_floats, normed, post_norm

from runtime.gpu.build.choices import Choice
from runtime.gpu.build.listing import listing
from runtime.gpu.build.offers import rewritten
from runtime.gpu.build.program import cover, tasks_of
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out


@pytest.mark.parametrize(
    ("body", "is_stored"),
    [
        (post_norm("64, 128", 128), False),
        (post_norm("64, 128", 128, "rms_norm(g)", "f32"), False),
        (post_norm("2, 128", 128), True),
        (post_norm("64, 128", 128, rest="output z = n"), True),
        (post_norm("64, 128", 128, rest="output z = reshape(n, [-1]) |> relu"), True),
        (post_norm("64, 128", 128, rest="output z = softmax(y) |> mul(n)"), True),
    ],
    ids=["layer_norm", "rms_norm", "small", "an output", "read through a view", "read later"],
)
def test_a_normalized_residual_is_stored_only_if_it_must_be(body, is_stored):
    plan, target = plan_of(body), Target()
    problems = rewritten(lay_out(plan, plan.dims, {})[1], target, ("cuda",))
    tasks = tasks_of(problems, target, ("cuda",))
    firsts = {
        span: Choice("cuda", task.candidates[0].name) for span, task in tasks.items() if task.candidates
    }
    launches = [launch for piece in cover(tasks, firsts, target) for launch in piece.launches]
    (result,) = (problem.result.buffer for problem in problems if problem.step.result == "n")
    assert any(view.buffer is result for launch in launches for view in launch.views) == is_stored


@pytest.mark.parametrize(
    ("body", "line"),
    [
        (after_floats(9, 72, "layer_norm(g, b)", "f16"), "y = layernorm(x, scale, bias, epsilon"),
        (after_floats(9, 72, "rms_norm(g, eps=0.25)", "f32"), "epsilon = 0.25\n  y = rmsnorm("),
        (after_floats(9, 72, "layer_norm(g, b) |> relu", "f16"), "it fuses only a constant weight and bias"),
        (normed("9, 72", 72, "layer_norm(x, g, b)"), "this step promises the CPU's bytes"),
    ],
    ids=["layer_norm", "rms_norm", "an epilogue", "exact"],
)
def test_cudnn_is_offered_the_norms_of_float_graphs(body, line):
    assert line in listing(plan_of(body))
