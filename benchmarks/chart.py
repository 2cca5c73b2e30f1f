"""Draws the figures that networks.py wrote with --json. Needs matplotlib.

python benchmarks/chart.py docs/performance.svg FIGURES.json…
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

TITLES = {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "mobilenet_v2": "MobileNetV2"}
SHOWN = ("opgraph", "opgraph, cuDNN only", "torch.compile", "PyTorch eager")


def main(target: str, *sources: str) -> None:
    files = [json.loads(Path(source).read_text("utf-8")) for source in sources]
    results = [result for file in files for result in file["results"]]
    bars = [[name for name in SHOWN if name in result["ms"]] for result in results]
    figure = Figure(
        figsize=(7.5, 0.6 + sum(0.45 + 0.27 * len(names) for names in bars)), layout="constrained"
    )
    panels = figure.subplots(len(results), squeeze=False, height_ratios=[len(names) for names in bars])
    for (axes,), result, names in zip(panels, results, bars, strict=True):
        rates = [result["batch"] / result["ms"][name] * 1e3 for name in names]
        colours = ["#1f6feb" if n == "opgraph" else "#91b8f5" if "opgraph" in n else "#afb8c1" for n in names]
        axes.bar_label(axes.barh(names, rates, color=colours), fmt="{:,.0f}", padding=4)
        axes.set_title(f"{TITLES.get(result['model'], result['model'])}, batch {result['batch']}", loc="left")
        axes.set(xticks=[], xlim=(0, 1.15 * max(rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    cards = " and ".join(dict.fromkeys(file["card"] for file in files))
    figure.suptitle(f"Images a second on an {cards}: opgraph in int8, PyTorch in fp16", fontsize=11)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opgraph"}):
        figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
