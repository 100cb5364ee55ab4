"""Counts what the first contracted schedule computes for one point away from the boundary."""

from collections import Counter

from stencil.harness import job_for

from autofuse._stencil import compiler
from autofuse._stencil.algebra.variants import variants
from autofuse._stencil.domain import interior_of
from autofuse._stencil.expression import postorder
from autofuse._stencil.lowering.rounding import Rounding
from autofuse._stencil.planning.nest import Nest
from autofuse._stencil.planning.partition import partition
from autofuse._stencil.planning.schedule import SCHEDULES
from kernels.gallery import GALLERY


def contracted(lossy):
    return Rounding.LOSSY if lossy else Rounding.CONTRACTED


def operations(graph, target="cpu", lossy=False):
    plan, counts = (
        partition(*next(variants(graph, contracted(lossy), SCHEDULES[target]))),
        Counter(),
    )
    for nest in (Nest(kernel, plan.levels) for kernel in plan.steps):
        for phase in nest.phases:
            body = nest.body(phase, interior_of(nest.box(phase)))
            counts.update(expr.op for expr in postorder(a.value for a in body))
    return counts


def gallery_graph(name, n):
    case = GALLERY[name]
    return job_for(case.function, *case.make_inputs(n)).graph


def schedule_names(function, *args, target="cpu", lossy=False):
    translations = compiler.translations(
        job_for(function, *args).graph, contracted(lossy), SCHEDULES[target]
    )
    return [each.schedule.name.removesuffix("-contracted") for each in translations]
