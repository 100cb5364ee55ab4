"""Backends with one known fault each. The worker imports them from here."""

import ctypes
import os
import signal
import time
from pathlib import Path

import torch

from autofuse._backends.protocol import Artifact
from autofuse._backends.pure_function import PureFunction
from autofuse._graph.replay import replay


class Fake:
    """Interprets the pure Graph, and passes the outputs through `spoil`."""

    def __init__(self, spoil=lambda outputs, inputs: outputs, on_build=lambda: None):
        self.spoil, self.on_build = spoil, on_build

    def build(self, job):
        self.on_build()
        yield Artifact(b"fake")

    def load(self, job, artifact):
        assert artifact.payload == b"fake"
        pure = PureFunction(job)
        run = pure.runner(replay(pure.nodes, len(pure.parameters), pure.results, job.device), False)
        return lambda *inputs: self.spoil(run(*inputs), inputs)


def _raise(*_):
    raise RuntimeError("no good")


def _hang(*_):
    if marker := os.environ.get("HANG_MARKER"):
        Path(marker + ".partial").write_text(str(os.getpid()))
        os.rename(marker + ".partial", marker)
    time.sleep(3600)


def _each(change):
    return lambda outputs, inputs: [change(output) for output in outputs]


def _stale():
    kept = []

    def spoil(outputs, inputs):
        kept[:] = kept if kept and kept[0].shape == outputs[0].shape else outputs
        return [old.copy_(new) for old, new in zip(kept, outputs, strict=True)]

    return spoil


def _scribble(outputs, inputs):
    inputs[0].view(-1)[-1] = 7
    return outputs


def _spoil_gpu(outputs, inputs):
    inputs[0].flatten()[torch.tensor([10**9], device=inputs[0].device)]
    return outputs


FAKES = {
    "pure": Fake(),
    "again": Fake(),
    "build_raises": Fake(on_build=_raise),
    "run_raises": Fake(_raise),
    "segfaults": Fake(lambda *_: ctypes.string_at(0)),
    "exits": Fake(on_build=lambda: os._exit(3)),
    "is_killed": Fake(on_build=lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "hangs": Fake(_hang),
    "build_hangs": Fake(on_build=_hang),
    "zeros": Fake(_each(torch.zeros_like)),
    "single_precision": Fake(_each(lambda output: output.float().to(output.dtype))),
    "drops_nan": Fake(_each(torch.nan_to_num)),
    "drops_negative_zero": Fake(_each(lambda output: output + 0.0)),
    "transposes": Fake(_each(lambda output: output.t().contiguous().t())),
    "reuses_its_output": Fake(_stale()),
    "scribbles": Fake(_scribble),
    "second_output_zero": Fake(lambda outputs, _: [outputs[0], outputs[1] * 0]),
    "spoils_gpu": Fake(_spoil_gpu),
}
globals().update(FAKES)
