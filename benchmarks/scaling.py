"""How a step's memory and time grow with the length of one dense sequence. Each figure is from one step."""

import argparse
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.step import add_model_options, build_variants, make_step, token_ids
from benchmarks.timing import DEVICE, machine, seconds
from lora_ops.engine.meter import measuring_peak

Curves = dict[str, dict[int, tuple[float, float]]]
"""For each variant and length, MiB and seconds."""


def measure(options: argparse.Namespace) -> Curves:
    variants = {name: model for name, model in build_variants(options).items() if options.only in name}
    curves: Curves = {name: {} for name in variants}
    for tokens in options.lengths:
        for name, model in variants.items():
            if name == "PEFT" and tokens > options.longest_plain:
                continue
            ids, dtype = token_ids(options, model.config.vocab_size, tokens).to(DEVICE), getattr(torch, options.dtype)
            make_step(model, ids[:, :8], dtype)()
            with measuring_peak(DEVICE) as peak:
                taken = seconds(make_step(model, ids, dtype))
            curves[name][tokens] = peak.bytes / 2**20, taken
            print(f"{name}, {tokens} tokens: {peak.bytes / 2**20:,.1f} MiB, {taken:.1f} s", flush=True)
    return curves


def draw(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    lengths = sorted({tokens for curve in curves.values() for tokens in curve})
    for index, (axes, title) in enumerate(
        zip(figure.subplots(1, 2), ("Step memory (MiB)", "Step time (s)"), strict=True)
    ):
        for name, curve in curves.items():
            style = "o-" if name.startswith("mlkit") else "s--"
            axes.loglog(list(curve), [figures[index] for figures in curve.values()], style, label=name, markersize=4)
        axes.set(title=title, xlabel="tokens")
        axes.set_xticks(lengths, [f"{tokens:,}" for tokens in lengths])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 1024, 2048, 4096, 8192])
    parser.add_argument("--longest-plain", type=int, default=4096, help="for plain PEFT, which needs the most memory")
    parser.add_argument("--only", default="", help="run only the variants whose name holds this")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    curves = measure(options)
    rows = [
        [name, *(f"{mib:,.0f} MiB, {taken:.1f} s" for mib, taken in curve.values())] for name, curve in curves.items()
    ]
    print(f"{machine()}; {options.dtype}\n{tabulate(rows, ['', *options.lengths])}")
    if options.chart:
        draw(curves, options.chart)
