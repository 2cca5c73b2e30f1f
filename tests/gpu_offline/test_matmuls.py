"""What an encoder's products are offered, and where a patch embedding's elements go. Neither needs a GPU."""

import matmul_cases
import numpy as np
import pytest
from networks import addresses, compiled

from runtime.gpu.build.baselines import baseline
from runtime.gpu.build.offers import offers
from runtime.gpu.build.program import tasks_of
from runtime.gpu.cuda import patches
from runtime.gpu.problem.candidates import Candidate, Target
from runtime.gpu.problem.layout import lay_out


def steps_of(body):
    plan = compiled(f"opgraph 1\ngraph g() {{\n{body}\n}}")
    return lay_out(plan, plan.dims, {})[1]


def candidates(steps):
    return [offer for offer in offers(steps, Target(), ("cuda",)) if isinstance(offer, Candidate)]


def test_a_quantized_product_never_stores_its_floats():
    product, scales, rescale, _ = steps_of(matmul_cases.quantizing("4, 197", 128, 512))
    (launch,) = candidates([product, scales, rescale])[0].launches
    buffers = {view.buffer for view in launch.views}
    assert {scales.result.buffer, rescale.result.buffer} <= buffers
    assert product.result.buffer not in buffers


@pytest.mark.parametrize(
    ("body", "is_stashed"),
    [
        (matmul_cases.residual("256, 128", 768, 768), True),
        (matmul_cases.normed_residual("256, 128", 768, 768), True),
        (matmul_cases.residual("1, 128", 768, 768), False),
        (matmul_cases.residual("256, 128", 768, 762), False),
    ],
    ids=["a residual", "with values by row", "one tile for each block", "rows that end inside a run"],
)
def test_which_residuals_are_stashed(body, is_stashed):
    first = candidates(steps_of(body))[0]
    assert ("stashed" in first.name) == is_stashed
    assert first.launches[-1].build_code(Target())


def test_a_product_with_block_scales_joins_no_span_after_it():
    body = matmul_cases.block_scales("4, 197", 256, 64) + "\noutput z = relu(y) |> softmax |> relu"
    tasks = tasks_of(steps_of(body), Target(), ("cuda", "cudnn"))
    assert [span for span in tasks if 0 in span] == [(0,)]
    assert tasks[0,].candidates[0].name.startswith("hopper_matmul")


@pytest.mark.parametrize(
    "body",
    [
        matmul_cases.quantizing("4, 197", 128, 512) + "\noutput z = relu(floats)",
        matmul_cases.quantizing("4, 197", 128, 520, block=""),
    ],
    ids=["another step reads the floats", "no tile holds a row"],
)
def test_a_product_is_not_always_quantized_in_its_epilogue(body):
    assert not candidates(steps_of(body)[:3])


@pytest.mark.parametrize("layout", ["", ", layout=nhwc"])
@pytest.mark.parametrize(("height", "width"), [(2, 3), (14, 14)])
def test_patches_times_their_weights_are_the_conv(layout, height, width, monkeypatch):
    (conv,) = steps_of(f"""input x: i8[2, 3, 29, 31](scale=1{layout})
    param w: i8[5, 3, {height}, {width}](scale=1)
    output y = conv(x, w, stride=[{height}, {width}])""")
    monkeypatch.setattr(patches, "pointwise", lambda problem, _: problem)
    copy, matmul = patches.as_matmul(conv)
    x, w = conv.sources
    image = np.random.default_rng(0).integers(-128, 128, x.buffer.nbytes)
    rows = np.zeros(copy.result.buffer.nbytes, int)
    rows[addresses(copy.result)] = image[addresses(copy.operands[0])]
    found = rows[addresses(matmul.sources[0])] @ matmul.sources[1].array().T
    for n, i, j in np.ndindex(found.shape[:3]):
        patch = image[addresses(x)][n, :, i * height : (i + 1) * height, j * width : (j + 1) * width]
        np.testing.assert_array_equal(found[n, i, j], (patch * w.array()).sum((1, 2, 3)))
    np.testing.assert_array_equal(addresses(matmul.result), addresses(conv.result).transpose(0, 2, 3, 1))


def test_patches_are_written_where_they_stand_among_the_tokens():
    conv, *_, concat, _ = steps_of("""input x: f16[2, 3, 32, 48]
    input first: f16[2, 1, 64]
    param w: f16[64, 3, 16, 16]
    rows = conv(x, w, stride=16) |> reshape([2, 64, -1]) |> transpose([0, 2, 1])
    output y = concat(first, rows, axis=1) |> relu""")
    assert concat.result.strides == (7 * 64, 64, 1)
    assert conv.result.buffer is concat.result.buffer
    tokens = addresses(conv.result).reshape(2, 64, 6).transpose(0, 2, 1)
    np.testing.assert_array_equal(tokens, addresses(concat.result)[:, 1:])
    assert len(baseline(concat, Target()).launches) == 1
