"""The gallery in idiomatic JAX. Helpers that are plain arithmetic and slicing are shared."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from kernels import (
    cahn_hilliard,
    elastic,
    euler,
    finite_volume,
    gray_scott,
    heat,
    jacobi,
    lattice_boltzmann,
    mhd,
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


def mhd_step(q: Array, dt: float, dx: float) -> Array:
    def dot(a: Array, b: Array) -> Array:
        return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]  # fuses, where a sum is a reduction

    def state_flux_and_speed(w: Array, axis: int) -> tuple[Array, Array, Array]:
        density, v, pressure, b = w[0], w[1:4], w[4], w[5:]
        energy = pressure / (mhd.GAMMA - 1) + 0.5 * (density * dot(v, v) + dot(b, b))
        total_pressure = pressure + 0.5 * dot(b, b)
        stress = [density * v[i] * v[axis] - b[i] * b[axis] for i in range(3)]
        stress[axis] += total_pressure
        power = (energy + total_pressure) * v[axis] - b[axis] * dot(v, b)
        flux = [density * v[axis], *stress, power, *(b * v[axis] - v * b[axis])]
        sound2 = mhd.GAMMA * pressure / density
        both = sound2 + dot(b, b) / density
        root = jnp.sqrt(jnp.maximum(both**2 - 4 * sound2 * b[axis] ** 2 / density, 0))
        state = jnp.stack([density, *(density * v), energy, *b])
        return state, jnp.stack(flux), jnp.sqrt(0.5 * (both + root))

    def inflow(w: Array, axis: int) -> Array:
        dim = 1 + axis
        a, b = w - jnp.roll(w, 1, dim), jnp.roll(w, -1, dim) - w
        slope = jnp.where(a * b > 0, jnp.sign(a) * jnp.minimum(jnp.abs(a), jnp.abs(b)), 0)
        left, right = w + 0.5 * slope, jnp.roll(w - 0.5 * slope, -1, dim)
        q_left, f_left, fast_left = state_flux_and_speed(left, axis)
        q_right, f_right, fast_right = state_flux_and_speed(right, axis)
        s_left = jnp.minimum(left[dim] - fast_left, right[dim] - fast_right)
        s_right = jnp.maximum(left[dim] + fast_left, right[dim] + fast_right)
        between = s_right * f_left - s_left * f_right + s_left * s_right * (q_right - q_left)
        between /= s_right - s_left
        flux = jnp.where(s_left >= 0, f_left, jnp.where(s_right <= 0, f_right, between))
        return jnp.roll(flux, 1, dim) - flux

    def rhs(q: Array) -> Array:
        v, b = q[1:4] / q[0], q[5:]
        pressure = (mhd.GAMMA - 1) * (q[4] - 0.5 * (q[0] * dot(v, v) + dot(b, b)))
        w = jnp.stack([q[0], *v, pressure, *b])
        return (inflow(w, 0) + inflow(w, 1)) / dx

    predicted = q + dt * rhs(q)
    return 0.5 * (q + predicted + dt * rhs(predicted))


def cahn_hilliard_step(c: Array, dt: float, dx: float) -> Array:
    def laplacian(a: Array) -> Array:
        sides = sum(jnp.roll(a, shift, axis) for axis in (0, 1) for shift in (1, -1))
        corners = sum(jnp.roll(a, (i, j), (0, 1)) for i in (1, -1) for j in (1, -1))
        return (4 * sides + corners - 20 * a) / (6 * dx**2)

    potential = c**3 - c - cahn_hilliard.KAPPA * laplacian(c)
    return c + dt * cahn_hilliard.MOBILITY * laplacian(potential)


def elastic_step(*arguments: Any) -> tuple[Array, ...]:
    vx, vy, vz, sxx, syy, szz, sxy, sxz, syz, density, lam, mu, dt, dx = arguments
    ahead: Callable[[Array, int], Array] = elastic.ahead
    behind: Callable[[Array, int], Array] = elastic.behind
    c = dt / dx
    buoyancy = c / density[elastic.INNER]
    # Padded increments, as in `fdtd_step`.
    vx += jnp.pad(buoyancy * (ahead(sxx, 0) + behind(sxy, 1) + behind(sxz, 2)), 2)
    vy += jnp.pad(buoyancy * (behind(sxy, 0) + ahead(syy, 1) + behind(syz, 2)), 2)
    vz += jnp.pad(buoyancy * (behind(sxz, 0) + behind(syz, 1) + ahead(szz, 2)), 2)
    exx, eyy, ezz = behind(vx, 0), behind(vy, 1), behind(vz, 2)
    dilation = c * lam[elastic.INNER] * (exx + eyy + ezz)
    shear = c * mu[elastic.INNER]
    sxx += jnp.pad(dilation + 2 * shear * exx, 2)
    syy += jnp.pad(dilation + 2 * shear * eyy, 2)
    szz += jnp.pad(dilation + 2 * shear * ezz, 2)
    sxy += jnp.pad(shear * (ahead(vx, 1) + ahead(vy, 0)), 2)
    sxz += jnp.pad(shear * (ahead(vx, 2) + ahead(vz, 0)), 2)
    syz += jnp.pad(shear * (ahead(vy, 2) + ahead(vz, 1)), 2)
    return vx, vy, vz, sxx, syy, szz, sxy, sxz, syz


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
    "mhd": mhd_step,
    "cahn_hilliard": cahn_hilliard_step,
    "elastic": elastic_step,
}
