"""Command-line options that the benchmarks share."""

import argparse
from pathlib import Path
from typing import Any

import torch

from bench.environment import ROOT

RESULTS = ROOT / "bench" / "results"


def parser_with_device_and_out(prog: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description)
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=devices, default=devices[0])
    parser.add_argument(
        "--out",
        type=Path,
        default=RESULTS,
        help="the folder for results (default: bench/results)",
    )
    return parser


def add_autofuse_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--candidates", nargs="+", metavar="NAME", help="passed to autofuse")
    parser.add_argument("--budget", type=float, metavar="SECONDS", help="passed to autofuse")


def autofuse_options(options: argparse.Namespace) -> dict[str, Any]:
    """Keyword arguments for the decorator, which keeps its defaults for what was not given."""
    given = {"candidates": options.candidates, "budget": options.budget}
    return {key: value for key, value in given.items() if value is not None}
