"""Measures the time to a first result in a new process, with a cold cache and a warm one.

The clock starts once torch is imported and the inputs exist. Eager shows the floor.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from typing import Any

from bench.environment import ROOT, describe
from bench.options import add_autofuse_options, autofuse_options, parser_with_device_and_out
from bench.results import write_json
from bench.summary import table
from bench.targets import Verdict
from kernels import GALLERY

TARGET_RATIO = 20
# TMPDIR is here because Inductor keeps its precompiled headers there, outside its cache folder.
CACHE_VARIABLES = (
    "AUTOFUSE_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TMPDIR",
)


def measure(contender: str, options: argparse.Namespace) -> dict[str, Any]:
    """One cold start in empty caches, then warm starts from what it left."""
    command = [sys.executable, "-m", "bench.first_result", contender, options.case, options.size]
    command += [options.device, json.dumps(autofuse_options(options))]
    with tempfile.TemporaryDirectory(prefix="autofuse-bench-") as scratch:
        caches = {name: tempfile.mkdtemp(dir=scratch) for name in CACHE_VARIABLES}
        environment = {**os.environ, **caches, "AUTOFUSE_QUIET": "1"}
        starts = []
        for _ in range(1 + options.repeats):
            done = subprocess.run(
                command, cwd=ROOT, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                raise SystemExit(f"{contender} failed:\n{done.stderr}")
            starts.append(json.loads(done.stdout.splitlines()[-1]))
    warm = statistics.median(start["seconds"] for start in starts[1:])
    return {"cold": starts[0]["seconds"], "warm": warm, "starts": starts}


def judge(figures: dict[str, dict[str, Any]]) -> Verdict:
    target = f"first result from a warm cache at least {TARGET_RATIO}× sooner than torch.compile"
    latest = figures["autofuse"]["starts"][-1]
    ratio = figures["compile"]["warm"] / figures["autofuse"]["warm"]
    met = ratio >= TARGET_RATIO and latest["source"] == "cache"  # a fallback starts fast too
    return Verdict(target, met, f"{ratio:.1f}×, with {latest['winner']} from {latest['source']}")


def main() -> None:
    parser = parser_with_device_and_out("python -m bench.startup", __doc__)
    parser.add_argument("--case", choices=list(GALLERY), default="weno5_step")
    parser.add_argument("--size", choices=["small", "large"], default="small")
    parser.add_argument("--repeats", type=int, default=3, help="warm starts (default: 3)")
    add_autofuse_options(parser)
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")

    figures = {name: measure(name, options) for name in ("eager", "autofuse", "compile")}
    verdict = judge(figures)
    workload = f"{options.case}/{options.size}"
    write_json(
        options.out / "startup.json",
        {
            "environment": describe(options.device),
            "workload": workload,
            "seconds": figures,
            "target": str(verdict),
        },
    )
    lines = [[name, f"{row['cold']:.3f}", f"{row['warm']:.3f}"] for name, row in figures.items()]
    print(table([f"{workload}, seconds", "cold", "warm"], lines), verdict, sep="\n\n")


if __name__ == "__main__":
    main()
