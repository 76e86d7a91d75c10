"""Timing and peak memory, shared by the benchmarks."""

import argparse
import itertools
import multiprocessing
import os
import platform
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from bayesnn.kernels import native

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The memory profiler would log each start and stop.


def parser(description):
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", type=torch.device, default="cpu")
    result.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    return result


def describe(device):
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((x.split(": ")[1] for x in lines if "model name" in x), platform.machine())
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return f"{name}, torch {torch.__version__}, {native.describe()}"


def processes(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def interleaved(jobs, device, rounds, calls=1):
    """Each job's seconds per call, for each round. Taking turns spreads any drift evenly.

    With several `calls` a round, an untimed one first warms the caches, as a real loop would.
    """
    seconds = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            if calls > 1:
                job()
            started = _clock(device)
            for _ in range(calls):
                job()
            seconds[name].append((_clock(device) - started) / calls)
    return {name: np.array(values) for name, values in seconds.items()}


def ratio(seconds, baseline):
    """The median of the rounds' ratios, with their quartiles."""
    low, median, high = np.percentile(seconds / baseline, [25, 50, 75])
    return f"{median:.2f} [{low:.2f}, {high:.2f}]"


def print_table(rows, headers):
    print(f"\n{tabulate(rows, headers, 'github', disable_numparse=True)}", flush=True)


def print_spreads(scores, columns):
    """`scores` has each row's values for each seed, and `columns` each column's format."""

    def cell(values, spec):
        return f"{values.mean():{spec}} ± {values.std(ddof=len(values) > 1):{spec}}"

    rows = [[name, *map(cell, np.transpose(x), columns.values())] for name, x in scores.items()]
    print_table(rows, ["Mean ± std over seeds", *columns])


def peak_megabytes(job, device):
    """The most tensor memory that one call holds at once, beyond what it started with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0) / 2**20


def _clock(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
