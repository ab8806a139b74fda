"""Whole optimiser steps, ours beside stock TRL's, on the same episodes.

    python benchmarks/step.py [--quick] [--json] [--steps N] [--all-setups] [--model ID] [--set model.quantize=nf4]

Each side runs in a fresh process, one after the other, so that peak memory is its own. Every step is timed, the first
included. Stock TRL trains one episode at a time with no activation checkpointing, unless --all-setups finds faster.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from stock_trl import run_stock
from workload import MODEL, OurTrainer, Shape, settings, with_tool_template

from deepagents_rl.config import Config
from deepagents_rl.model.hardware import find_hardware, peak_memory
from deepagents_rl.model.memory import GB, Footprint

SHAPES = {
    "multi-turn": Shape(prompt=1000, generations=8, turns=4, generated=40, observed=150),
    "single-turn": Shape(prompt=1000, generations=8, turns=1, generated=160, observed=0),
}
QUICK_LAYERS = 6
STOCK_SETUPS = ((1, False), (2, False), (2, True))
"""Micro-batch size and activation checkpointing."""


def run_ours(config: Config, shape: Shape, steps: int, scratch: Path) -> dict[str, Any]:
    trainer = OurTrainer(config, shape, scratch)
    model, flops = trainer.worker.local.model, Counter[str]()
    projections, head = Footprint(model.config, config).projections, model.get_output_embeddings().weight.numel()

    def count(module: Any, inputs: Any, output: torch.Tensor) -> None:
        passes = 2 if torch.is_grad_enabled() else 1  # frozen weights need one product on the way back
        flops["all"] += 2 * projections * passes * inputs[0].numel()

    model.get_input_embeddings().register_forward_hook(count)
    seconds, parts = [], Counter[str]()
    for _ in range(steps):
        started = time.perf_counter()
        done = trainer.step()
        seconds.append(time.perf_counter() - started)
        parts.update(done.seconds)
    tokens = [sample.tokens for sample in done.groups[0] if sample.tokens]
    return {
        "seconds": seconds,
        "tokens": {
            "generated": sum(sum(t.mask) for t in tokens),
            "all": sum(len(t.prompt_ids) + len(t.completion_ids) for t in tokens),
        },
        "split": {name: parts[name] / steps for name in ("prefill", "decode", "tools", "grading", "backward")},
        "flops": flops["all"] / steps + 3 * 2 * head * sum(sum(t.mask) for t in tokens),  # sampled, scored, and back
        "estimate_gb": trainer.worker.local.plan.peak_bytes / GB,
    }


def matmul_rate(dtype: str) -> float:
    """The best of several large products, in operations a second."""
    device = find_hardware().device
    size = 8192 if device.type == "cuda" else 2048
    matrix, best = torch.randn(size, size, dtype=getattr(torch, dtype), device=device), 0.0
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
    return best


def _with_peak(side: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    return side(*arguments) | {"peak_gb": peak_memory(find_hardware().device) / GB}


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def compare(name: str, config: Config, steps: int, all_setups: bool, scratch: Path) -> dict[str, Any]:
    shape = SHAPES[name]
    ours = in_fresh_process(_with_peak, run_ours, config, shape, steps, scratch)
    tried = []
    for setup in STOCK_SETUPS[: None if all_setups else 1]:
        label = f"micro-batch {setup[0]}{', checkpointing' * setup[1]}"
        try:
            tried.append(
                in_fresh_process(_with_peak, run_stock, config, shape, steps, *setup, scratch) | {"setup": label}
            )
        except torch.OutOfMemoryError:
            print(f"{name}: stock TRL, {label}: out of memory", file=sys.stderr)
    if not tried:
        sys.exit("Stock TRL ran out of memory. Try --all-setups, or choose a smaller --model.")
    stock = min(tried, key=lambda result: fmean(result["seconds"]))
    if ours["tokens"] != stock["tokens"]:
        sys.exit(f"The work was not equal: we trained on {ours['tokens']}, and stock TRL on {stock['tokens']}.")
    rate = in_fresh_process(matmul_rate, config.model.dtype)
    return {
        "shape": name,
        "speedup": fmean(stock["seconds"]) / fmean(ours["seconds"]),
        "speedup_low": min(stock["seconds"]) / max(ours["seconds"]),
        "speedup_high": max(stock["seconds"]) / min(ours["seconds"]),
        "memory_ratio": ours["peak_gb"] / stock["peak_gb"],
        "episodes_per_hour": shape.generations * 3600 / fmean(ours["seconds"]),
        "matmul_share": ours["flops"] / fmean(ours["seconds"]) / rate,
        "matmul_gflops": rate / 1e9,
        "ours": ours,
        "stock": stock,
        "stock_setups": tried,
    }


def describe(result: dict[str, Any]) -> str:
    ours = result["ours"]
    sides = [("ours", ours), *((f"stock TRL, {stock['setup']}", stock) for stock in result["stock_setups"])]
    return "\n  ".join(
        [
            f"{result['shape']}: {result['speedup']:.2f}x "
            f"({result['speedup_low']:.2f} to {result['speedup_high']:.2f}), "
            f"{result['memory_ratio']:.2f} of the memory, {result['episodes_per_hour']:.0f} episodes an hour",
            *(f"{label}: {fmean(side['seconds']):.1f} s a step, {side['peak_gb']:.2f} GB" for label, side in sides),
            f"tokens a step, on both sides: {ours['tokens']}; our estimate of memory: {ours['estimate_gb']:.2f} GB",
            "our seconds: " + ", ".join(f"{name} {value:.2f}" for name, value in ours["split"].items()),
            f"we use {result['matmul_share']:.0%} of {result['matmul_gflops']:.0f} GFLOP/s (attention not counted)",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--quick", action="store_true", help=f"one step, with only the model's first {QUICK_LAYERS} layers"
    )
    parser.add_argument("--steps", type=int, default=2, help="steps on each side")
    parser.add_argument("--all-setups", action="store_true", help="compare with the fastest of several stock set-ups")
    parser.add_argument("--json", action="store_true", help="print a record for each shape, the multi-turn one last")
    parser.add_argument("--model", default=MODEL, help="a model whose tokenizer has <|im_end|>")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a key of the config")
    options = parser.parse_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    values = dict(pair.split("=", 1) for pair in options.set)
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        model = with_tool_template(options.model, Path(scratch, "model"), QUICK_LAYERS if options.quick else None)
        for name, shape in SHAPES.items():
            config = settings(model, shape, **values)
            results.append(
                compare(name, config, 1 if options.quick else options.steps, options.all_setups, Path(scratch))
            )
            print(describe(results[-1]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        print(*map(json.dumps, reversed(results)), sep="\n")


if __name__ == "__main__":
    main()
