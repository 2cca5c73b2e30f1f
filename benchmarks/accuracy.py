"""Quantizes an encoder from the model hub with default settings, and compares it with PyTorch's float model.

    python benchmarks/accuracy.py minilm|bert stsb-dev.csv      # two sentences and a score in each row
    python benchmarks/accuracy.py distilbert sst2-dev.tsv       # a sentence and its label in each row
    python benchmarks/accuracy.py vit|dinov2 PHOTOS             # a folder of 224×224 photos

Every tenth row calibrates, or the first 100 photos by name, and the rest are scored. It needs `transformers`.
"""

from __future__ import annotations

import argparse
import csv
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

import opgraph
import runtime
from opgraph import resources

Batch = dict[str, np.ndarray]
BATCH = 8


@dataclass(frozen=True)
class Model:
    """A model with no shipped `graph` goes through ONNX. Photos are normalized by `mean` and `deviation`."""

    checkpoint: str
    loader: str
    outputs: tuple[str, ...]
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    graph: str | None = None
    tokens: tuple[str, ...] = ("input_ids", "attention_mask", "token_type_ids")


MODELS = {
    "minilm": Model("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", ("last_hidden_state",)),
    "bert": Model("google-bert/bert-base-uncased", "AutoModel", ("embedding",), graph="bert.og"),
    "distilbert": Model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        ("logits",),
        tokens=("input_ids", "attention_mask"),
    ),
    "dinov2": Model(
        "facebook/dinov2-small", "AutoModel", ("pooler_output",), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    ),
    "vit": Model(
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        ("logits",),
        (0.5,),
        (0.5,),
        "vit.og",
    ),
}


class Float(torch.nn.Module):
    """The hub's model, from the bytes of photos, or from token ids, their mask and perhaps their types."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.about, self.model = model, getattr(transformers, model.loader).from_pretrained(model.checkpoint)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self.about.mean:
            mean, deviation = (
                torch.tensor(x).reshape(-1, 1, 1) for x in (self.about.mean, self.about.deviation)
            )
            inputs = ((inputs[0].permute(0, 3, 1, 2).float() / 255 - mean) / deviation,)
        results = self.model(*inputs)
        # `pooled` makes the embedding of the hidden states.
        return tuple(results[name.replace("embedding", "last_hidden_state")] for name in self.about.outputs)


def photos(files: Sequence[Path]) -> Batch:
    return {"image": np.stack([np.asarray(Image.open(f).convert("RGB")) for f in files])}


def samples(model: Model, path: Path) -> tuple[list[Any], list[Any], Callable[[Sequence[Any]], Batch]]:
    """The samples that calibrate, those that are scored, and what makes a batch of some."""
    if model.mean:
        files = sorted(path.iterdir())
        return files[:100], files[100:], photos
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.checkpoint)
    with path.open(newline="", encoding="utf-8") as file:
        tabs = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        rows = [row[:-1] for row in (tabs if path.suffix == ".tsv" else csv.reader(file))]
    calibrating = [sentence for row in rows[::10] for sentence in row]
    others = dict.fromkeys(sentence for row in rows for sentence in row if sentence not in calibrating)

    def tokens(sentences: Sequence[str]) -> Batch:
        found = tokenizer(list(sentences), padding=True, return_tensors="np")
        return {name: found[name] for name in model.tokens}

    return calibrating, list(others), tokens


def in_batches(items: Sequence[Any], make: Callable[[Sequence[Any]], Batch]) -> Iterator[Batch]:
    return (make(items[first : first + BATCH]) for first in range(0, len(items), BATCH))


def export(peer: Float, example: Batch, path: Path) -> None:
    free = {name: {0: "N", 1: "T"} if x.ndim == 2 else {0: "N"} for name, x in example.items()}
    inputs, outputs = tuple(map(torch.tensor, example.values())), list(peer.about.outputs)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            peer,
            inputs,
            path,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=free,
            dynamo=False,
        )


def pooled(x: np.ndarray, batch: Batch) -> np.ndarray:
    """The mean over the real tokens, if `x` has a row for each."""
    if x.ndim == 2:
        return x
    mask = batch["attention_mask"][:, :, None]
    return (x * mask).sum(1) / mask.sum(1)


def same_alone(engine: runtime.Engine, batch: Batch) -> int:
    """How many sentences of a padded batch give the same bytes when run alone, with no padding."""
    together, same = engine(batch), 0
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        alone = engine({name: x[row : row + 1, :length] for name, x in batch.items()})
        same += all(y.tobytes() == together[name][row][: y.shape[1]].tobytes() for name, y in alone.items())
    return same


def quantized(peer: Float, batches: list[Batch], given: argparse.Namespace) -> opgraph.Quantized:
    model, options = peer.about, {"dtype": given.dtype, "device": given.device}
    if model.graph:
        graph = opgraph.read(resources.path(f"graphs/{model.graph}"))
        graph = replace(graph, outputs=tuple(each for each in graph.outputs if each.name in model.outputs))
        weights = transformers.utils.cached_file(model.checkpoint, "model.safetensors")
        return opgraph.quantize(graph, batches, weights, **options)
    with tempfile.TemporaryDirectory() as folder:
        export(peer, {name: x[:2] for name, x in batches[0].items()}, file := Path(folder, "float.onnx"))
        return opgraph.quantize(file, batches, **options)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--dtype", default="i8")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="score only every Nth sample")
    parser.add_argument("--save", type=Path, metavar="FILE.og", help="keep the quantized graph")
    parser.add_argument("--load", type=Path, metavar="FILE.og", help="score a graph that was kept")
    given = parser.parse_args()
    model = MODELS[given.model]
    torch.set_grad_enabled(False)
    peer = Float(model).eval()
    calibrating, scored, make = samples(model, given.data)
    scored = scored[:: given.every]

    if given.load:
        graph = opgraph.read(given.load)
    else:
        result = quantized(peer, list(in_batches(calibrating, make)), given)
        print(f"calibrated on {result.samples}; {len(result.fallbacks)} values left in float")
        if given.save:
            result.save(given.save)
        graph = result.graph
    plan = opgraph.compile(graph)
    ops = Counter(node.op for node in graph.nodes)
    blocks = sum(node.op == "dynamic_quantize" and "block" in node.attributes for node in graph.nodes)
    print(f"{given.model}, scored on {len(scored)}: block scales in {blocks} of {ops['attention']} layers")
    print(f"{sum(map(plan.is_exact, plan.steps))} of {len(plan.steps)} steps are exact", flush=True)

    engine = runtime.Engine(plan, given.device, tune=False)
    pairs: dict[str, list[np.ndarray]] = {name: [] for name in model.outputs}
    for batch in in_batches(scored if model.mean else sorted(scored, key=len), make):  # to pad less
        found = engine(batch)
        for name, expected in zip(model.outputs, peer(*map(torch.tensor, batch.values())), strict=True):
            pairs[name].append(np.array([pooled(x, batch) for x in (found[name], expected.numpy())], float))
    for name, parts in pairs.items():
        ours, theirs = np.concatenate(parts, 1)
        cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
        snr = 10 * np.log10(np.square(theirs).sum() / np.square(ours - theirs).sum())
        print(f"{name}: mean cosine {cosines.mean():.5f}, least {cosines.min():.4f}, SNR {snr:.1f} dB")
        if name == "logits":
            same = ours.argmax(1) == theirs.argmax(1)
            print(f"float's class on {same.sum()} of {len(same)} ({same.mean():.2%})")
    if not model.mean:
        some = scored[: 4 * BATCH]
        same_bytes = sum(same_alone(engine, batch) for batch in in_batches(some, make))
        print(f"{same_bytes} of {len(some)} sentences give the same bytes alone as in a padded batch")


if __name__ == "__main__":
    main()
