"""`autofuse doctor`: prints the facts about this machine, and the findings."""

from __future__ import annotations

import collections
import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from typing import Annotated

import typer

from autofuse._cli.common import AsJson, print_columns, print_json
from autofuse._cluster import parsing
from autofuse._diagnosis.doctor import architectures
from autofuse._diagnosis.doctor.facts import Facts, Rates
from autofuse._diagnosis.doctor.findings import Finding, findings, sm
from autofuse._errors import BadRequest
from autofuse._report import Trial
from autofuse._tuning.progress import StatusLine
from autofuse._units import amount, count, duration
from autofuse._verdict import is_unfused

_WIDTH = 100

Rows = Iterator[tuple[str, str]]


def command(
    device: Annotated[
        str | None,
        typer.Option(help="The device to check.", show_default="the first GPU, else the CPU"),
    ] = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="Time for all fusers.")] = 120,
    as_json: AsJson = False,
) -> None:
    """Check this machine's set-up, try each fuser, and measure what the hardware can do."""
    from autofuse._diagnosis.doctor.gathering import gather  # slow to import

    if not budget > 0:
        raise BadRequest(f"--budget must be a positive number of seconds, not {budget}")
    requested = None if device is None else parsing.device(device)
    progress = StatusLine("", "trying")
    with progress.shown():
        facts = gather(requested, budget, progress.announce)
    found = findings(facts)
    if as_json:
        print_json({**dataclasses.asdict(facts), "findings": list(map(dataclasses.asdict, found))})
    else:
        _print(facts, found)
    raise typer.Exit(1 if any(finding.level == "broken" for finding in found) else 0)


def _print(facts: Facts, found: list[Finding]) -> None:
    print("Set-up")
    print_columns([*_software(facts), *_machine(facts)], "  ")
    if facts.fusers:
        print(f"\nFusers on {facts.device}, for a float32 pointwise function")
        print_columns([_fuser(trial, facts.default_fuser) for trial in facts.fusers], "  ")
    if facts.rates:
        print(f"\nMeasured on {facts.device}")
        print_columns(list(_rates(facts.rates)), "  ")
    for finding in found:
        print(f"\n{finding.level.upper()} {finding.name}")
        for text in (finding.problem, f"Fix: {finding.fix}"):
            lines = textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
            print(textwrap.indent("\n".join(lines), "  "))
    levels = collections.Counter(finding.level for finding in found)
    state = "The set-up is broken" if levels["broken"] else "The set-up works"
    warnings, notes = (count(levels[level], level) for level in ("warning", "note"))
    print(f"\n{state}, with {warnings} and {notes}.")


def _software(facts: Facts) -> Rows:
    software, driver, flags = facts.software, facts.driver, facts.flags
    yield "Python", software.python
    cuda = f"CUDA {software.cuda}, cuDNN {software.cudnn}" if software.cuda else "without CUDA"
    yield "torch", f"{software.torch}, {cuda}"
    parts = [driver.version, driver.cuda and f"for CUDA up to {driver.cuda}"]
    yield "driver", ", ".join(filter(None, parts)) or "none"
    if facts.gpus:
        tf32 = {"matrix products": flags["matmul_precision"] != "highest"}
        yield "TF32", _yes_or_no(tf32 | {"convolutions": flags["cudnn_tf32"]})
        cudnn = {name: flags[f"cudnn_{name}"] for name in ("benchmark", "deterministic")}
        yield "cuDNN", _yes_or_no({"enabled": flags["cudnn"], **cudnn})


def _yes_or_no(states: Mapping[str, bool]) -> str:
    return ", ".join(f"{name}: {'yes' if state else 'no'}" for name, state in states.items())


def _machine(facts: Facts) -> Rows:
    for index, gpu in enumerate(facts.gpus):
        support = architectures.support(gpu.capability, facts.software.architectures)
        code = {"machine code": "yes", None: "unknown"}.get(support, "no")
        size = f"{gpu.multiprocessors} multiprocessors, {gpu.bytes / 2**30:.0f} GiB"
        yield f"cuda:{index}", f"{gpu.name}, {sm(gpu)}, {size}; machine code in torch: {code}"
    processor = facts.processor
    yield "CPU", processor.name
    allowed = ", ".join(
        f"{number:g} from {source}" for source, number in processor.allowances.items()
    )
    yield "threads", f"{processor.threads} (limits: {allowed})"
    yield "compiler", facts.compiler.version or "none"
    for cache in facts.caches:
        held = count(cache.winners, "winner") if cache.exists else "not created yet"
        yield "cache", f"{cache.path} ({held})"
    for name, value in facts.variables.items():
        yield "variable", f"{name}={value}"


def _fuser(trial: Trial, default: str | None) -> tuple[str, str, str]:
    if trial.seconds is None:
        return trial.name, trial.status, trial.reason or ""
    remark = " (the default of torch.jit.script)" * (trial.name == default)
    does = "runs" if is_unfused(trial.name) else "fuses"
    return trial.name, does, duration(trial.seconds) + remark


def _rates(rates: Rates) -> Rows:
    def by_dtype(found: Mapping[str, float], unit: str) -> str:
        return ", ".join(f"{dtype} {amount(rate, unit)}" for dtype, rate in found.items())

    yield "launch", duration(rates.launch_seconds)
    yield "bandwidth", amount(rates.bytes_a_second, "B/s")
    yield "matrix products", by_dtype(rates.products, "FLOP/s")
    if rates.pointwise:
        yield "fused arithmetic", by_dtype(rates.pointwise, "FLOP/s")
        yield "divisions", by_dtype(rates.divisions, "div/s")
    for kind, seconds in rates.convolution_seconds.items():
        times = ", ".join(f"{flags} {duration(each)}" for flags, each in seconds.items())
        yield f"{kind}, per sample", f"cuDNN {times}"
