"""Exports Hugging Face architectures to ONNX, and compares opgraph's float results with ONNX Runtime's.

    python benchmarks/transformers_models.py [NAME ...] [--device cpu] [--int8]

Each has seeded weights, so nothing is downloaded. Its batch is free, as is a text's length, and one plan runs
at two sizes. With --int8 it is then quantized, and must give the CPU's bytes. The status is 1 if any differs.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
import transformers

import opgraph
import runtime

LIMIT = 1e-4  # of the largest output
SIZES = ((2, 24), (3, 77))  # batches, and lengths of text


@dataclass(frozen=True)
class Model:
    """A class of `transformers`, and where its configuration is not the default."""

    architecture: str
    options: dict[str, Any] = field(default_factory=dict)
    sample: tuple[int, ...] = ()  # the shape of an image or a sound; none for text

    def built(self) -> Any:
        torch.manual_seed(0)
        architecture = getattr(transformers, self.architecture)
        model = architecture(architecture.config_class(**self.options)).eval()
        for weight in model.parameters():
            if weight.min() == weight.max():  # a bias of 0 or a gain of 1 would hide a mistake
                weight.add_(torch.randn_like(weight), alpha=0.05)
        return model

    def dims(self) -> dict[str, int]:
        """Its free sizes, with their first values."""
        return dict(zip("N" if self.sample else "NT", SIZES[0], strict=False))

    def inputs(self, batch: int, length: int) -> dict[str, np.ndarray]:
        """Every sentence but the first is padded."""
        random = np.random.default_rng(0)
        if self.sample:
            return {"x": random.standard_normal((batch, *self.sample), np.float32)}
        mask = np.arange(length) < np.linspace(length, 5, batch)[:, None]
        return {"input_ids": random.integers(3, 1000, mask.shape), "attention_mask": mask.astype(np.int64)}


PHOTO = (3, 224, 224)
SMALL = {"hidden_size": 384, "intermediate_size": 1536}
SHALLOW = {"num_hidden_layers": 3}
RESNET = transformers.ResNetConfig(out_features=["stage4"])
MODELS = {
    "vit": Model("ViTModel", {}, PHOTO),
    "dinov2": Model("Dinov2Model", {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518}, PHOTO),
    "bert": Model("BertModel"),
    "minilm": Model("BertModel", SMALL | {"num_hidden_layers": 6}),
    "distilbert": Model("DistilBertModel"),
    "whisper": Model("WhisperForAudioClassification", {}, (80, 3000)),
    "detr": Model("DetrForObjectDetection", {"backbone_config": RESNET}, (3, 320, 416)),
    "beit": Model("BeitModel", SHALLOW | {"use_relative_position_bias": True}, PHOTO),
    "clip": Model("CLIPTextModel", SHALLOW),
    "deberta": Model(
        "DebertaV2Model", SHALLOW | SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}
    ),
    "modernbert": Model("ModernBertModel", SHALLOW | {"local_attention": 32}),
    "mpnet": Model("MPNetModel", SHALLOW),
    "roberta": Model("RobertaModel", SHALLOW),
    "segformer": Model("SegformerForSemanticSegmentation", {}, PHOTO),
    "swin": Model("SwinModel", {}, PHOTO),
    "t5": Model("T5EncoderModel"),
    "wav2vec2": Model("Wav2Vec2Model", SHALLOW, (16000,)),
    "yolos": Model("YolosForObjectDetection", SHALLOW | {"image_size": [224, 320]}, PHOTO),
}


class Exported(torch.nn.Module):
    """With plain tensors for results."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.encoder if model.config.model_type == "whisper" else model

    def forward(self, x: Any, mask: Any = None) -> tuple[Any, ...]:
        results = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        return tuple(results.values())


def export(model: Model, path: Path) -> None:
    inputs = model.inputs(*SIZES[0])
    free = {name: dict(enumerate(model.dims())) for name in inputs}
    with warnings.catch_warnings(action="ignore"):
        arguments = Exported(model.built()).eval(), tuple(map(torch.tensor, inputs.values())), path
        torch.onnx.export(*arguments, input_names=list(inputs), dynamic_axes=free, dynamo=False)


def difference(model: Model, path: Path, engine: runtime.Engine) -> float:
    """The largest, as a share of that output's largest value."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    shares = []
    for sizes in SIZES:
        inputs = model.inputs(*sizes)
        for ours, theirs in zip(engine(inputs).values(), session.run(None, inputs), strict=True):
            assert ours.shape == theirs.shape
            shares.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
    return float(np.max(shares))


def has_the_cpus_bytes(model: Model, path: Path, device: str) -> bool:
    inputs = model.inputs(*SIZES[0])
    plan = opgraph.compile(opgraph.quantize(path, [inputs], device="cpu"), dims=model.dims())
    ours, expected = runtime.Engine(plan, device, tune=False)(inputs), runtime.execute(plan, inputs, "cpu")
    return all(np.array_equal(ours[name], expected[name]) for name in expected)


def agrees(name: str, device: str, int8: bool) -> bool:
    model, start = MODELS[name], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        export(model, path := Path(folder, "model.onnx"))
        engine = runtime.Engine(opgraph.compile(path, dims=model.dims()), device, tune=False)
        found = difference(model, path, engine)
        backends = ", ".join(sorted({placement.backend for placement in engine.explain()}))
        facts = f"{len(engine.plan.steps):4} steps on {engine.device_name} ({backends})"
        verdict = "agrees" if found <= LIMIT else "DIFFERS"
        print(f"{name:12} {verdict} {found:7.1e}  {facts}  {time.perf_counter() - start:4.0f} s", flush=True)
        if not int8:
            return found <= LIMIT
        is_same = has_the_cpus_bytes(model, path, device)
        print(f"{name:12} in int8", "has the CPU's bytes" if is_same else "DIFFERS from the CPU", flush=True)
        return found <= LIMIT and is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--int8", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - MODELS.keys():
        parser.error(f"no model is named {min(unknown)}")
    torch.set_grad_enabled(False)
    print(", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, onnxruntime)))
    verdicts = [agrees(name, given.device, given.int8) for name in given.names or MODELS]
    print(f"{sum(verdicts)} of {len(verdicts)} agree")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
