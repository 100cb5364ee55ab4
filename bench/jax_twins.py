"""The gallery in idiomatic JAX. Helpers that are plain arithmetic and slicing are shared."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from kernels import (
    euler,
    finite_volume,
    gray_scott,
    heat,
    jacobi,
    lattice_boltzmann,
    shallow_water,
    spectral,
    wave,
    weno5,
)

Array = Any  # the shared helpers are annotated for torch


def weno5_of_padded(padded: Array) -> Array:
    return weno5.weno5(*weno5.five_views(padded))


def weno5_step(q: Array) -> Array:
    return weno5_of_padded(jnp.concatenate([q[:, -2:], q, q[:, :2]], axis=1))


def rusanov_step(
    flux_and_speed: Callable[[Array, int], tuple[Array, Array]], q: Array, dt: float, dx: float
) -> Array:
    def inflow(q: Array, axis: int) -> Array:
        cells = [jnp.roll(q, shift, axis) for shift in range(2, -4, -1)]
        left, right = weno5.weno5(*cells[:5]), weno5.weno5(*cells[:0:-1])
        flux_left, speed_left = flux_and_speed(left, axis)
        flux_right, speed_right = flux_and_speed(right, axis)
        speed = jnp.maximum(speed_left, speed_right)
        flux = 0.5 * (flux_left + flux_right - speed * (right - left))
        return jnp.roll(flux, 1, axis) - flux

    def rhs(q: Array, dx: float) -> Array:
        return (inflow(q, q.ndim - 2) + inflow(q, q.ndim - 1)) / dx

    return finite_volume.rk3(rhs, q, dt, dx)


def burgers_step(u: Array, dt: float, dx: float) -> Array:
    return rusanov_step(lambda u, _: (0.5 * u**2, jnp.abs(u)), u, dt, dx)


def euler_step(q: Array, dt: float, dx: float) -> Array:
    def flux_and_speed(q: Array, axis: int) -> tuple[Array, Array]:
        pressure = (euler.GAMMA - 1) * (q[3] - 0.5 * (q[1] ** 2 + q[2] ** 2) / q[0])
        velocity = q[axis] / q[0]
        flux = [q[axis], q[1] * velocity, q[2] * velocity, (q[3] + pressure) * velocity]
        flux[axis] += pressure
        return jnp.stack(flux), jnp.abs(velocity) + jnp.sqrt(euler.GAMMA * pressure / q[0])

    return rusanov_step(flux_and_speed, q, dt, dx)


def periodic_laplacian(a: Array, weights: tuple[float, ...]) -> Array:
    total = a.ndim * weights[0] * a
    for axis in range(a.ndim):
        for distance, weight in enumerate(weights[1:], start=1):
            total += weight * (jnp.roll(a, distance, axis) + jnp.roll(a, -distance, axis))
    return total


def heat_step(u: Array, dt: float, dx: float) -> Array:
    return u + dt * heat.DIFFUSIVITY / dx**2 * periodic_laplacian(u, (-2, 1))


def wave_step(p: Array, p_old: Array, speed: Array, dt: float, dx: float) -> Array:
    return 2 * p - p_old + (speed * (dt / dx)) ** 2 * periodic_laplacian(p, wave.WEIGHTS)


def pad_axes(a: Array, *axes: int) -> Array:
    """One zero on both ends of each of the axes."""
    return jnp.pad(a, [(1, 1) if axis in axes else (0, 0) for axis in range(a.ndim)])


def shallow_water_step(h: Array, u: Array, v: Array, dt: float, dx: float) -> tuple[Array, ...]:
    mean_x: Callable[[Array], Array] = shallow_water.mean_x
    mean_y: Callable[[Array], Array] = shallow_water.mean_y
    outflow = jnp.diff(pad_axes(mean_x(h) * u[1:-1], 0), axis=0)
    outflow += jnp.diff(pad_axes(mean_y(h) * v[:, 1:-1], 1), axis=1)
    h = h - dt / dx * outflow
    curl = jnp.diff(v[:, 1:-1], axis=0) - jnp.diff(u[1:-1], axis=1)
    vorticity = shallow_water.CORIOLIS + pad_axes(curl, 0, 1) / dx
    bernoulli = shallow_water.GRAVITY * h + 0.5 * (mean_x(u**2) + mean_y(v**2))
    du = mean_y(vorticity[1:-1] * mean_x(v)) - jnp.diff(bernoulli, axis=0) / dx
    dv = -mean_x(vorticity[:, 1:-1] * mean_y(u)) - jnp.diff(bernoulli, axis=1) / dx
    return h, u + dt * pad_axes(du, 0), v + dt * pad_axes(dv, 1)


def lattice_boltzmann_step(f: Array, tau: float) -> Array:
    f_eq = lattice_boltzmann.equilibrium(*lattice_boltzmann.moments(f))
    return jnp.stack(
        [
            jnp.roll(f[i] - (f[i] - f_eq[i]) / tau, velocity, axis=(0, 1))
            for i, velocity in enumerate(lattice_boltzmann.VELOCITIES)
        ]
    )


def fdtd_step(
    ex: Array, ey: Array, ez: Array, hx: Array, hy: Array, hz: Array, dt: float, dx: float
) -> tuple[Array, ...]:
    c = dt / dx
    hx -= c * (jnp.diff(ez, axis=1) - jnp.diff(ey, axis=2))
    hy -= c * (jnp.diff(ex, axis=2) - jnp.diff(ez, axis=0))
    hz -= c * (jnp.diff(ey, axis=0) - jnp.diff(ex, axis=1))
    # Adding a padded curl fuses, where `.at[].add` is a scatter.
    ex += c * pad_axes(jnp.diff(hz[:, :, 1:-1], axis=1) - jnp.diff(hy[:, 1:-1], axis=2), 1, 2)
    ey += c * pad_axes(jnp.diff(hx[1:-1], axis=2) - jnp.diff(hz[:, :, 1:-1], axis=0), 0, 2)
    ez += c * pad_axes(jnp.diff(hy[:, 1:-1], axis=0) - jnp.diff(hx[1:-1], axis=1), 0, 1)
    return ex, ey, ez, hx, hy, hz


def neighbour_sum(a: Array) -> Array:
    return a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]


def jacobi_sweeps(u: Array, source: Array, dx: float) -> Array:
    for _ in range(jacobi.SWEEPS):
        u = u.at[1:-1, 1:-1].set(0.25 * (neighbour_sum(u) + dx**2 * source[1:-1, 1:-1]))
    return u


def gray_scott_step(u: Array, v: Array, dt: float) -> tuple[Array, ...]:
    reaction = u * v * v
    du = gray_scott.DIFFUSION_U * periodic_laplacian(u, (-2, 1)) + gray_scott.FEED * (1 - u)
    dv = gray_scott.DIFFUSION_V * periodic_laplacian(v, (-2, 1))
    dv -= (gray_scott.FEED + gray_scott.KILL) * v
    return u + dt * (du - reaction), v + dt * (dv + reaction)


def spectral_step(w: Array, kx: Array, ky: Array, dt: float) -> Array:
    def derivative(k: Array, field_hat: Array) -> Array:
        return jnp.fft.irfft2(1j * k * field_hat, s=w.shape)

    k_squared = kx**2 + ky**2
    w_hat = jnp.fft.rfft2(w)
    stream_hat = w_hat / jnp.maximum(k_squared, 1)
    advection = derivative(kx, stream_hat) * derivative(ky, w_hat)
    advection -= derivative(ky, stream_hat) * derivative(kx, w_hat)
    resolved = (jnp.abs(kx) < len(w) / 3) & (jnp.abs(ky) < len(w) / 3)
    damping = 0.5 * dt * spectral.VISCOSITY * k_squared
    w_hat = ((1 - damping) * w_hat + dt * jnp.fft.rfft2(advection) * resolved) / (1 + damping)
    return jnp.fft.irfft2(w_hat, s=w.shape)


TWINS: dict[str, Callable[..., Any]] = {
    "weno5": weno5_of_padded,
    "weno5_step": weno5_step,
    "burgers": burgers_step,
    "euler": euler_step,
    "heat": heat_step,
    "wave": wave_step,
    "shallow_water": shallow_water_step,
    "lattice_boltzmann": lattice_boltzmann_step,
    "fdtd": fdtd_step,
    "jacobi": jacobi_sweeps,
    "gray_scott": gray_scott_step,
    "spectral": spectral_step,
}
