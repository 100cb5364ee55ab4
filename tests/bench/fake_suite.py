"""A suite whose contenders misbehave. Workers import it, so it is a module of its own."""

import os
import signal
import time

import psutil
import torch

from bench.measure import Contender

ANSWER = torch.ones(4)


def right():
    return Contender(ANSWER.clone, ANSWER.clone)


def raises():
    raise ValueError("no such kernel")


def misbehave(job):
    contenders = {
        "eager": right,
        "wrong": lambda: Contender(lambda: None, lambda: 1.01 * ANSWER),
        "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "raises": raises,
        "autofuse": right,
    }
    job.time(job.prepare(contenders, lambda: ANSWER), batch_seconds=0)


def watch_the_other_worker(job):
    """One worker prepares until the other has been timed. That one notes if the first is paused."""
    pid_file, end_file = job.options.out / "pid", job.options.out / "timed"
    if job.name == "preparing":
        (job.options.out / "new").write_text(str(os.getpid()))
        (job.options.out / "new").rename(pid_file)
        while not end_file.exists():
            time.sleep(0.01)
        return
    while not pid_file.exists():
        time.sleep(0.01)
    with job.exclusive():
        job.row.figures["the other"] = psutil.Process(int(pid_file.read_text())).status()
    end_file.touch()
