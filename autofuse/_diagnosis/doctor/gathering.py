"""Collects all the facts. A measurement that raises on a broken machine becomes a fact too."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from autofuse._backends import EAGER, torchscript
from autofuse._diagnosis.doctor import inspection, measurements
from autofuse._diagnosis.doctor.facts import Facts
from autofuse._errors import BadRequest, summarise
from autofuse._graph import settings

T = TypeVar("T")


def gather(requested: torch.device | None, budget: float, announce: Callable[[str], None]) -> Facts:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the findings report the same problems, with fixes
        return _measured(inspected(requested), budget, announce)


def inspected(requested: torch.device | None) -> Facts:
    """The facts without the measurements."""
    gpus, driver = inspection.gpus_and_driver()
    device = "cpu"
    if gpus and (requested is None or requested.type == "cuda"):
        index = (requested and requested.index) or 0
        if index >= len(gpus):
            raise BadRequest(f"there is no {requested}: the last GPU here is cuda:{len(gpus) - 1}")
        device = f"cuda:{index}"
    return Facts(
        software=inspection.software(),
        processor=inspection.processor(),
        device=device,
        requested=requested.type if requested else None,
        gpus=gpus,
        driver=driver,
        compiler=inspection.compiler(),
        caches=inspection.caches(),
        flags=settings.current(),
        variables=inspection.variables(),
    )


def _measured(facts: Facts, budget: float, announce: Callable[[str], None]) -> Facts:
    device, errors = torch.device(facts.device), {}

    def attempt(what: str, measure: Callable[..., T], *arguments: Any) -> T | None:
        announce(what)
        try:
            return measure(device, *arguments)
        except Exception as error:
            errors[what] = summarise(error)
            return None

    fusers, in_process = attempt("the fusers", measurements.fusers, budget, announce) or ((), False)
    if fusers and fusers[0].status != "ok":
        errors[EAGER] = fusers[0].reason or ""
    generates = any(trial.name == "stencil" and trial.status == "ok" for trial in fusers)
    rates = attempt("the machine's rates", measurements.measured_rates, generates)
    if rates and device.type == "cuda" and facts.software.cudnn:
        seconds = attempt("convolutions", measurements.convolution_seconds)
        rates = dataclasses.replace(rates, convolution_seconds=seconds or {})
    return dataclasses.replace(
        facts,
        fusers=fusers,
        default_fuser=torchscript.default_fuser(device.type),
        races_in_process=in_process,
        rates=rates,
        transformer_error=attempt("a Transformer encoder", measurements.transformer_error),
        errors=errors,
    )
