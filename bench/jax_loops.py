"""The whole simulations as JAX users write them, round `lax.scan` or `lax.while_loop`.

Each takes its PyTorch twin's arguments, with arrays for tensors, and returns a call to time.
`kernels` imports torch, so it is imported only where needed: `fresh_process.py` times imports.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Array = Any  # the shared helpers are annotated for torch
Call = Callable[[], Any]


def _neighbours(u: Array, distance: int) -> Array:
    shifts = [jnp.roll(u, sign * distance, axis) for axis in range(u.ndim) for sign in (1, -1)]
    return sum(shifts[1:], shifts[0])


def _wave(u: Array, previous: Array, c2: Array) -> Array:
    laplacian = 4 / 3 * _neighbours(u, 1) - _neighbours(u, 2) / 12 - 2.5 * u.ndim * u
    return 2 * u - previous + c2 * laplacian


def _repeated(step: Callable[[Any], Any], state: Any, steps: int) -> Any:
    return lax.scan(lambda each, _: (step(each), None), state, length=steps)[0]


def heat(u: Array, steps: int) -> Call:
    def run(u: Array) -> Array:
        return _repeated(lambda u: u + 0.2 * (_neighbours(u, 1) - 4 * u), u, steps)

    return partial(jax.jit(run), u)


def wave(u: Array, previous: Array, c2: Array, steps: int) -> Call:
    def run(u: Array, previous: Array, c2: Array) -> Array:
        def step(pair: Any) -> Any:
            return _wave(pair[0], pair[1], c2), pair[0]

        return _repeated(step, (u, previous), steps)[0]

    return partial(jax.jit(run), u, previous, c2)


wave_3d = wave


def heat_3d(u: Array, steps: int) -> Call:
    def run(u: Array) -> Array:
        return _repeated(lambda u: u + 0.1 * (_neighbours(u, 1) - 6 * u), u, steps)

    return partial(jax.jit(run), u)


def reaction(u: Array, v: Array, dt: float, steps: int) -> Call:
    from kernels.gray_scott import DIFFUSION_U, DIFFUSION_V, FEED, KILL

    def step(fields: Any) -> Any:
        u, v = fields
        reacted = u * v * v
        du = DIFFUSION_U * (_neighbours(u, 1) - 4 * u) - reacted + FEED * (1 - u)
        dv = DIFFUSION_V * (_neighbours(v, 1) - 4 * v) + reacted - (FEED + KILL) * v
        return u + dt * du, v + dt * dv

    return partial(jax.jit(lambda *fields: _repeated(step, fields, steps)), u, v)


def maxwell(ez: Array, hx: Array, hy: Array, steps: int) -> Call:
    def step(fields: Any) -> Any:
        ez, hx, hy = fields
        hx, hy = hx - 0.5 * (ez[:, 1:] - ez[:, :-1]), hy + 0.5 * (ez[1:] - ez[:-1])
        curl = hy[1:, 1:-1] - hy[:-1, 1:-1] - hx[1:-1, 1:] + hx[1:-1, :-1]
        return ez + jnp.pad(0.5 * curl, 1), hx, hy

    return partial(jax.jit(lambda *fields: _repeated(step, fields, steps)[0]), ez, hx, hy)


def _shot(c2: Array, wavelet: Array, rows: Array, columns: Array) -> Array:
    def step(fields: Any, amplitude: Array) -> Any:
        u = _wave(fields[0], fields[1], c2).at[20, 30].add(amplitude)
        return (u, fields[0]), u[rows, columns]

    return lax.scan(step, (jnp.zeros_like(c2),) * 2, wavelet)[1]


def seismic(*arguments: Array) -> Call:
    return partial(jax.jit(_shot), *arguments)


def seismic_gradient(*arguments: Array) -> Call:
    return partial(jax.jit(jax.grad(lambda *given: (_shot(*given) ** 2).sum())), *arguments)


def conjugate_gradients(b: Array, iterations: int, tolerance: float) -> Call:
    def iterate(state: Any) -> Any:
        count, x, r, p, rr = state
        ap = 4.0001 * p - _neighbours(p, 1)
        alpha = rr / (p * ap).sum()
        x, r = x + alpha * p, r - alpha * ap
        new = (r * r).sum()
        return count + 1, x, r, r + new / rr * p, new

    def is_unconverged(state: Any) -> Array:
        return (state[0] < iterations) & (jnp.sqrt(state[4]) >= tolerance)

    def run(b: Array) -> Array:
        start = 0, jnp.zeros_like(b), b, b, (b * b).sum()
        return lax.while_loop(is_unconverged, iterate, start)[1]

    return partial(jax.jit(run), b)


def cavity(solver: Any, steps: int) -> Call:
    from kernels.cavity import INSIDE, ddx, ddy, neighbours, tendency

    dx, viscosity = solver.dx, solver.viscosity

    def step(fields: Any) -> Any:
        u, v, p = fields
        dt = jnp.minimum(0.4 * dx / (abs(u) + abs(v)).max(), 0.2 * dx**2 / viscosity)
        u, v = (f.at[INSIDE].add(dt * tendency(f, u, v, viscosity, dx)) for f in (u, v))
        source = (ddx(u, dx) + ddy(v, dx)) * (dx**2 / dt)

        def sweep(p: Array) -> Array:
            return jnp.pad((neighbours(p) - source) / 4, 1, mode="edge").at[-1].set(0.0)

        p = _repeated(sweep, p, solver.sweeps)
        return u.at[INSIDE].add(-dt * ddx(p, dx)), v.at[INSIDE].add(-dt * ddy(p, dx)), p

    fields = tuple(jnp.asarray(each.cpu().numpy()) for each in (solver.u, solver.v, solver.p))
    return partial(jax.jit(lambda fields: _repeated(step, fields, steps)[:2]), fields)


def particle_in_cell(x: Array, v: Array, e: Array, dt: float, steps: int) -> Call:
    from kernels.particle_in_cell import PARTICLES_PER_CELL

    def step(state: Any) -> Any:
        x, v, e = state
        corner = jnp.floor(x)
        weight, left = x - corner, corner.astype(int) % len(e)
        right = (left + 1) % len(e)
        v = v - dt * (e[left] * (1 - weight) + e[right] * weight)
        current = jnp.zeros_like(e).at[left].add(v * (1 - weight)).at[right].add(v * weight)
        return x + dt * v, v, e + dt / PARTICLES_PER_CELL * (current - current.mean())

    return partial(jax.jit(lambda state: _repeated(step, state, steps)[1:]), (x, v, e))
