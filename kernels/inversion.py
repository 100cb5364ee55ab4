"""Full-waveform inversion: recovers a wave speed from recordings, and draws it."""

import argparse
import math
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

if not __package__:  # run as a file, which needs the repository's root on the path
    sys.path[0] += "/.."

from autofuse import autofuse
from kernels.case import Device
from kernels.grid import angles

SOURCES, RECEIVERS = 6, 48


class Survey:
    """Sources and receivers on a ring in the unit square, inside an absorbing sponge layer."""

    def __init__(self, n: int = 96, device: Device = "cpu") -> None:
        x, y = (angle / (2 * math.pi) for angle in angles(n, 2, device))
        self.dx, self.dt, self.steps, self.frequency = 1 / n, 0.4 / n, 3 * n, n / 14

        def spot(centre: tuple[float, float], radius: float) -> Tensor:
            return torch.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / radius**2)

        self.true_speed = 1 + 0.1 * spot((0.42, 0.57), 0.1) - 0.08 * spot((0.6, 0.4), 0.07)
        self.sources = torch.stack([spot(place, 1.5 / n) for place in _ring(SOURCES)]) * n**2
        self.rows, self.columns = (torch.tensor(_ring(RECEIVERS), device=device) * n).long().T
        depth = torch.maximum((x - 0.5).abs(), (y - 0.5).abs()) - 0.36
        self.sponge: Tensor | None = 2000 * depth.clamp(min=0) ** 2

    def wavelet(self, t: float) -> float:
        """The Ricker wavelet, which every source emits."""
        phase = (math.pi * (self.frequency * t - 1)) ** 2
        return (1 - 2 * phase) * math.exp(-phase)


def _ring(count: int) -> list[tuple[float, float]]:
    """Evenly spaced points on a circle about the centre of the square."""
    turns = [2 * math.pi * k / count for k in range(count)]
    return [(0.5 + 0.33 * math.cos(angle), 0.5 + 0.33 * math.sin(angle)) for angle in turns]


@autofuse
def shots(survey: Survey, speed: Tensor) -> Tensor:
    """The pressure by time, source and receiver, under p_tt + 2 s p_t = c² ∇²p + f."""
    dt, dx, sponge = survey.dt, survey.dx, survey.sponge
    p = p_old = torch.zeros_like(survey.sources)
    traces = []
    for step in range(survey.steps):
        q = F.pad(p, (1, 1, 1, 1))
        around = q[:, 2:, 1:-1] + q[:, :-2, 1:-1] + q[:, 1:-1, 2:] + q[:, 1:-1, :-2]
        force = survey.wavelet(step * dt) * survey.sources
        p_new = 2 * p - p_old + dt**2 * (speed**2 * (around - 4 * p) / dx**2 + force)
        if sponge is not None:
            p_new = (p_new + dt * sponge * p_old) / (1 + dt * sponge)
        p, p_old = p_new, p
        traces.append(p[:, survey.rows, survey.columns])
    return torch.stack(traces)


def misfit(traces: Tensor, observed: Tensor) -> Tensor:
    return (traces - observed).square().sum() / observed.square().sum()


def invert(
    survey: Survey, iterations: int, record: Callable[[Survey, Tensor], Tensor] = shots
) -> tuple[Tensor, list[float]]:
    """The speed found from a uniform guess, and the misfit before each iteration."""
    observed = record(survey, survey.true_speed)
    speed = torch.ones_like(survey.true_speed, requires_grad=True)
    optimiser = torch.optim.Adam([speed], lr=0.005, eps=0.3 * survey.dx**2)
    misfits = []
    for _ in range(iterations):
        optimiser.zero_grad()
        loss = misfit(record(survey, speed), observed)
        loss.backward()
        optimiser.step()
        misfits.append(loss.item())
    return speed.detach(), misfits


def draw(survey: Survey, speed: Tensor, misfits: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, field, title in zip(maps, (survey.true_speed, speed), ("true", "found"), strict=True):
        image = axes.imshow(field.cpu(), cmap="RdBu_r", vmin=0.9, vmax=1.1)
        axes.plot(survey.columns.cpu(), survey.rows.cpu(), "k.", markersize=3)
        axes.set(title=f"{title} speed", xticks=[], yticks=[])
    figure.colorbar(image, ax=maps)
    curve.semilogy(misfits)
    curve.set(title="misfit", xlabel="iteration")
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=96, help="points along each axis (default: 96)")
    parser.add_argument("--iterations", type=int, default=60)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", default="inversion.png", help="(default: inversion.png)")
    options = parser.parse_args()

    survey = Survey(options.n, options.device)
    speed, misfits = invert(survey, options.iterations)
    print(shots.report(wait=False))
    print(f"the misfit went from {misfits[0]:.2e} to {misfits[-1]:.2e}")
    draw(survey, speed, misfits, options.out)
    print(f"drew {options.out}")


if __name__ == "__main__":
    main()
