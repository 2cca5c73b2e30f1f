"""A small but whole YOLO, as PyTorch exports it with free sizes: backbone, neck, box decoding and NMS."""

import io
import warnings

import numpy as np
import pytest
from onnx_models import assert_agree, by_onnxruntime, normal, onnx, unpadded

import opgraph
import runtime
from opgraph.onnx import from_model
from runtime.gpu.build.baselines import baseline
from runtime.gpu.cuda.compiler import compile_kernel
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

BINS, CLASSES, WIDTH = 4, 3, 8


def layer(before, window=3, stride=1):
    conv = nn.Conv2d(before, WIDTH, window, stride, window // 2)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.SiLU())


class Suppress(torch.autograd.Function):
    """ONNX's op, as exporters put it in. Tracing needs only some rows of the right type."""

    @staticmethod
    def forward(context, boxes, scores):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, boxes, scores):
        limits = (graph.op("Constant", value_t=torch.tensor([limit])) for limit in (50, 0.3, 0.55))
        return graph.op("NonMaxSuppression", boxes, scores, *limits)


class Yolo(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.down = layer(3, stride=4), layer(WIDTH // 2), layer(2 * WIDTH, stride=2)
        self.pyramid, self.neck = layer(2 * WIDTH, 1), layer(3 * WIDTH, 1)
        self.head = nn.Conv2d(WIDTH, 4 * BINS + CLASSES, 1)

    def decoded(self, x, stride):
        batch, _, height, width = x.shape
        sides, scores = self.head(x).flatten(2).split([4 * BINS, CLASSES], 1)
        sides = (sides.view(batch, 4, BINS, -1).softmax(2) * torch.arange(BINS)[:, None]).sum(2)
        rows, columns = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
        anchors = torch.stack([columns, rows]).flatten(1)
        return torch.cat([anchors - sides[:, :2], anchors + sides[:, 2:]], 1) * stride, scores.sigmoid()

    def forward(self, image):
        x = self.stem(image)
        fine = torch.cat([x, self.branch(x.chunk(2, 1)[1])], 1)
        x = self.down(fine)
        coarse = self.pyramid(torch.cat([x, functional.max_pool2d(x, 5, 1, 2)], 1))
        fine = self.neck(torch.cat([functional.interpolate(coarse, scale_factor=2.0), fine], 1))
        levels = zip(self.decoded(fine, 4), self.decoded(coarse, 8), strict=True)
        boxes, scores = (torch.cat(parts, 2) for parts in levels)
        boxes = boxes.transpose(1, 2)
        picks = Suppress.apply(boxes, scores)
        images, kinds, places = picks[:, 0], picks[:, 1], picks[:, 2]
        return picks, boxes[images, places], scores[images, kinds, places]


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    file, sizes = io.BytesIO(), {"image": {0: "batch", 2: "height", 3: "width"}}
    names = {"input_names": ["image"], "output_names": ["picks", "boxes", "scores"], "dynamic_axes": sizes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Yolo().eval(), (torch.zeros(1, 3, 32, 32),), file, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


@pytest.fixture(scope="module")
def plan(model):
    return opgraph.compile(from_model(model))


def test_one_plan_finds_onnxruntimes_detections_at_any_size(model, plan, device):
    engine = runtime.Engine(plan, device, tune=False)
    for shape in ((1, 3, 32, 48), (3, 3, 40, 24)):
        expected = by_onnxruntime(model, {"image": normal(*shape)})
        assert len(expected["picks"]) > 10 and np.unique(expected["picks"][:, 0]).size == shape[0]
        assert_agree(unpadded(engine({"image": normal(*shape)}), expected), expected)


def test_every_step_has_a_gpu_kernel(plan):
    pytest.importorskip("cupy", reason="CuPy is not installed")
    candidates = [baseline(step, Target()) for step in lay_out(plan, plan.dims, {})[1]]
    assert all(candidate.launches or candidate.name == "view" for candidate in candidates)
    kernels = {each.kernel.name: each.kernel for candidate in candidates for each in candidate.launches}
    for kernel in kernels.values():
        assert compile_kernel(kernel, Target()).startswith(b"\x7fELF")
