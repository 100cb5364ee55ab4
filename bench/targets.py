"""The project's speed targets, and whether a run meets them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.contenders import PEERS, TORCH_OPTIONS, contenders_for
from bench.ratios import fastest, mean_speed_up, speed_up, speed_ups
from bench.results import Measurement, Results
from kernels import GALLERY

BOUND_BY_MEMORY = ("heat", "wave", "shallow_water", "lattice_boltzmann")

Finding = tuple[bool, str] | None
"""Whether a workload meets a target and the figure that says so, or None if it cannot be told."""


@dataclass(frozen=True)
class Verdict:
    target: str
    met: bool | None
    figure: str = ""
    gaps: str = ""
    """What the verdict should have rested on, and could not."""

    def __str__(self) -> str:
        if self.met is None:
            return f"not measured: {self.target}"
        word = "pass" if self.met else "MISS"
        line = f"{word}{' so far' if self.gaps else ''}: {self.target}: {self.figure}"
        return f"{line} ({self.gaps})" if self.gaps else line


def verdicts(results: Results) -> list[Verdict]:
    everything = [
        f"{name}/{size}" for name, case in GALLERY.items() for size in case.sizes[results.device]
    ]
    on_gpu = results.device == "cuda"
    found = [
        _on_average(results, "large", 2, "default torch.compile", ["compile"]),
        _on_average(results, "small", 3 if on_gpu else 5, "default torch.compile", ["compile"]),
        _on_average(results, None, 2.5, "default torch.compile", ["compile"]),
        _on_each(
            results,
            "each kernel within 5% of the best torch option",
            everything,
            _close_to_best_torch_option,
            TORCH_OPTIONS,
        ),
        _on_each(results, "peak memory no more than torch.compile's", everything, _no_more_memory),
    ]
    if on_gpu:
        streaming = [f"{name}/large" for name in BOUND_BY_MEMORY]
        found += [
            _on_average(results, "large", 1.6, "the best peer of each case", PEERS),
            _on_average(results, None, 2, "the best peer of each case", PEERS),
            _on_each(results, "at most 1.25× the time of the copy", streaming, _close_to_copy),
            _on_each(results, "WENO5 step, 1024², in 12 µs", ["weno5_step/medium"], _within_12_us),
            _on_each(results, "five-view WENO5 within 5 µs of NNC", ["weno5/large"], _close_to_nnc),
        ]
    return found


def _on_average(
    results: Results, size: str | None, least: float, rival_name: str, rivals: Sequence[str]
) -> Verdict:
    """Without a size, over every size of every kernel."""
    target = f"{size or 'all'} sizes, geometric mean, at least {least}× {rival_name}"
    rows = results.of_size(size) if size else list(results.measurements.values())
    wanted = sum(1 if size else len(case.sizes[results.device]) for case in GALLERY.values())
    mean = mean_speed_up(rows, rivals)
    if mean is None:
        return Verdict(target, None)
    ratios = speed_ups(rows, rivals)
    worst = min(ratios, key=ratios.__getitem__)
    figure = f"{mean:.2f}×, lowest {worst} {ratios[worst]:.2f}×"
    return Verdict(target, mean >= least, figure, _gaps(results, list(ratios), wanted, rivals))


def _on_each(
    results: Results,
    target: str,
    labels: list[str],
    judge: Callable[[Measurement], Finding],
    rivals: Sequence[str] = (),
) -> Verdict:
    rows = [results.measurements[label] for label in labels if label in results.measurements]
    findings = {row.label: finding for row in rows if (finding := judge(row))}
    if not findings:
        return Verdict(target, None)
    misses = [label for label, (met, _) in findings.items() if not met]
    shown = findings if len(labels) <= len(BOUND_BY_MEMORY) else misses
    figure = ", ".join(f"{label} {findings[label][1]}" for label in shown) or f"all {len(findings)}"
    return Verdict(target, not misses, figure, _gaps(results, list(findings), len(labels), rivals))


def _gaps(results: Results, judged: list[str], wanted: int, rivals: Sequence[str]) -> str:
    """A rival that was left out or ran out of time might have been the fastest."""

    def lacks_a_rival(row: Measurement) -> bool:
        unfinished = ("timeout", "abandoned")
        return any(
            name not in row.outcomes or row.outcomes[name].status in unfinished
            for name in contenders_for(results.device, row.size)
            if name in rivals
        )

    gaps = [f"{len(judged)} of {wanted} workloads"] if len(judged) < wanted else []
    if lacking := sum(lacks_a_rival(results.measurements[label]) for label in judged):
        gaps.append(f"a rival is missing on {lacking}")
    return "; ".join(gaps)


def _close_to_best_torch_option(row: Measurement) -> Finding:
    ours, best = row.seconds("autofuse"), fastest(row, TORCH_OPTIONS)
    if ours is None or best is None:
        return None
    seconds, name = best
    return ours <= 1.05 * seconds, f"{ours * 1e6:.1f} µs against {name} {seconds * 1e6:.1f}"


def _no_more_memory(row: Measurement) -> Finding:
    if not speed_up(row, ["compile"]):
        return None
    ours, theirs = row.outcomes["autofuse"].peak_bytes, row.outcomes["compile"].peak_bytes
    if ours is None or theirs is None:
        return None
    return ours <= theirs, f"{ours:,} bytes against {theirs:,}"


def _close_to_copy(row: Measurement) -> Finding:
    ratio = speed_up(row, ["copy"])
    return (1 / ratio <= 1.25, f"{1 / ratio:.2f}×") if ratio else None


def _within_12_us(row: Measurement) -> Finding:
    ours = row.seconds("autofuse")
    return (ours <= 12e-6, f"{ours * 1e6:.1f} µs") if ours else None


def _close_to_nnc(row: Measurement) -> Finding:
    ours, theirs = row.seconds("autofuse"), row.seconds("nnc")
    return (ours <= theirs + 5e-6, f"{(ours - theirs) * 1e6:+.1f} µs") if ours and theirs else None
