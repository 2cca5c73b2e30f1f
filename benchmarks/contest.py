"""Builds opgraph's engines and their peers side by side, each in a process, and then times them in turns."""

from __future__ import annotations

import fcntl
import json
import multiprocessing
import re
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Protocol, TypeAlias, cast

import numpy as np

import opgraph
import runtime

TURNS, SECONDS_A_TURN = 3, 0.15


class Case(Protocol):
    """A model at one size. It is hashable, and its `str` names it."""

    @property
    def batch(self) -> int: ...

    def ours(self, options: dict[str, Any]) -> Ours:
        """`options` are the engine's."""

    def peer(self, name: str) -> Peer: ...

    def for_peers(self) -> Case:
        """Cases that differ only for opgraph share their peers."""


Entry: TypeAlias = tuple[Case, str]


class Ours:
    """opgraph's engine, with its inputs on the GPU. `make_inputs` takes a seed."""

    def __init__(
        self, plan: opgraph.Plan, make_inputs: Callable[[int], dict[str, np.ndarray]], options: dict[str, Any]
    ) -> None:
        import cupy

        self.plan, self.make_inputs, inputs = plan, make_inputs, make_inputs(1)
        self.ends = sorted({0, len(next(iter(inputs.values()))) - 1})
        rows = {name: array[self.ends] for name, array in inputs.items()}
        with ThreadPoolExecutor() as thread:
            on_cpu = thread.submit(runtime.Engine(plan, "cpu"), rows)
            self.engine = runtime.Engine(plan, "cuda", **options)
        self.expected = on_cpu.result()
        self.on_gpu = {name: cupy.asarray(array) for name, array in make_inputs(0).items()}
        self.out = self.engine(self.on_gpu)

    def __call__(self) -> None:
        self.engine(self.on_gpu, self.out)

    def check(self) -> str:
        """Runs it on new inputs, so that anything stale would show. The CPU ran the first and the last."""
        for name, array in self.make_inputs(1).items():
            self.on_gpu[name].set(array)
        self()
        expected, found = self.expected, {name: a[self.ends].get() for name, a in self.out.items()}
        if not all(np.isfinite(array).all() and array.std() > 0 for array in expected.values()):
            return "WRONG: an output is flat or not finite"
        if all(found[name].tobytes() == expected[name].tobytes() for name in expected):
            return "the CPU's bytes"
        likeness = min(np.corrcoef(found[name].ravel(), expected[name].ravel())[0, 1] for name in expected)
        is_close = likeness > 0.99 and not all(map(self.plan.is_exact, self.plan.steps))
        return f"{'close' if is_close else 'WRONG'}: the correlation with the CPU's outputs is {likeness:.5f}"

    def profile(self) -> list[tuple[str, str, int, float]]:
        """For each kernel, or each set of like ones: its steps, its name, its calls and their µs."""
        from runtime.timing import step_times

        times = defaultdict(list)
        for placement, seconds in zip(
            self.engine.explain(), step_times(self.engine, self.make_inputs(0), 3), strict=True
        ):
            if placement.kernel != "view":
                steps = re.sub(r"\d+", "#", placement.steps[-1])
                times[steps, f"{placement.backend}: {placement.kernel}"].append(seconds * 1e6)
        return [(*key, len(each), statistics.mean(each)) for key, each in times.items()]


class Peer:
    """A call of PyTorch's that gives one tensor, replayed from a CUDA graph."""

    def __init__(self, call: Callable[[], Any]) -> None:
        from peer import graphed

        self.replay, self.result = graphed(call)

    def __call__(self) -> None:
        self.replay()

    def check(self) -> str:
        return "" if self.result.isfinite().all() else "WRONG: its result is not finite"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def take_turns_at_tuning(lock: Path) -> None:
    """Keeps this process's tuner from timing kernels while another's does."""
    from runtime.gpu.device import clocks

    clocks.time_launches = locked(lock)(clocks.time_launches)


def contend(case: Case, name: str, args: Namespace, parent: Connection) -> None:
    """Builds one contender, says so, and then answers each request."""
    from runtime.gpu.device import clocks

    take_turns_at_tuning(args.lock)
    contender = case.ours(engine_options(args)) if name == "opgraph" else case.peer(name)

    def turn() -> list[float]:
        calls = round(SECONDS_A_TURN / clocks.time_each(contender, 3)[-1])
        return clocks.time_each(contender, min(max(calls, 5), 100))

    parent.send(True)
    while request := parent.recv():
        answer: Callable[[], Any] = turn if request == "turn" else getattr(contender, request)
        parent.send((answer if request == "check" else locked(args.lock)(answer))())


class Workers:
    """A process for each contender. One that fails, or is not ready in time, is left out."""

    def __init__(self, entries: list[Entry], args: Namespace) -> None:
        context, start = multiprocessing.get_context("spawn"), time.monotonic()
        self.pipes, self.processes = {}, {}
        for entry in entries:
            self.pipes[entry], theirs = context.Pipe()
            self.processes[entry] = context.Process(target=contend, args=(*entry, args, theirs))
            self.processes[entry].start()
            theirs.close()
        building = {pipe: entry for entry, pipe in self.pipes.items()}
        while building and (ready := wait(list(building), start + args.patience - time.monotonic())):
            for entry in map(building.pop, cast(list[Connection], ready)):
                if self.answer(entry):
                    print(
                        f"{entry[0]}: {entry[1]} is ready after {time.monotonic() - start:.0f} s", flush=True
                    )
        for entry in building.values():
            self.drop(entry, f"was not ready in {args.patience:.0f} s")

    def ask(self, entry: Entry, request: str) -> None:
        if entry in self.pipes:
            self.pipes[entry].send(request)

    def answer(self, entry: Entry) -> Any:
        try:
            return self.pipes[entry].recv() if entry in self.pipes else None
        except EOFError:
            return self.drop(entry, "failed")

    def close(self) -> None:
        for pipe in self.pipes.values():
            with suppress(OSError):
                pipe.send("")
        deadline = time.monotonic() + 3
        for entry in list(self.pipes):
            self.processes[entry].join(max(deadline - time.monotonic(), 0))
            self.drop(entry)

    def drop(self, entry: Entry, why: str = "") -> None:
        self.processes[entry].kill()
        self.processes[entry].join()
        del self.pipes[entry]
        if why:
            print(f"{entry[0]}: {entry[1]} {why}", flush=True)


def measure(case: Case, workers: Workers, peers: list[str], *, profile: bool) -> dict[str, Any]:
    entries = {"opgraph": (case, "opgraph")} | {peer: (case.for_peers(), peer) for peer in peers}
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(TURNS):
        for name, entry in entries.items():
            workers.ask(entry, "turn")
            seconds[name] += workers.answer(entry) or []
    times = {name: statistics.median(each) * 1e3 for name, each in seconds.items() if each}
    print(f"\n{case}")
    for name, ms in times.items():
        label, ratio = name if name == "opgraph" else f"torch.compile {name}", ms / times.get("opgraph", ms)
        print(
            f"  {label:20} {ms:8.3f} ms {case.batch / ms * 1e3:9,.0f} a second {ratio:6.2f}× as long",
            flush=True,
        )
    if profile:
        workers.ask(entries["opgraph"], "profile")
        for steps, kernel, calls, microseconds in workers.answer(entries["opgraph"]) or ():
            print(f"    {calls:3} × {microseconds:7.1f} µs  {steps[-48:]:48}  {kernel}", flush=True)
    return {"case": str(case), "ms": times}


def add_engine_options(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", nargs="+", choices=["cudnn", "cuda"], help="limit the engines to these")
    parser.add_argument("--no-tune", action="store_true", help="take the first kernel that works")
    parser.add_argument("--no-hopper", action="store_true", help="bar Hopper's instructions, and cuDNN")
    parser.add_argument("--lock", type=Path, default=Path(tempfile.gettempdir(), "opgraph-timing.lock"))
    parser.add_argument("--json", type=Path, help="write the figures here too")


def engine_options(args: Namespace) -> dict[str, Any]:
    return {"backends": args.backend, "tune": not args.no_tune, "hopper": not args.no_hopper}


def add_options(parser: ArgumentParser, peers: Sequence[str]) -> None:
    parser.add_argument("--against", nargs="*", choices=peers, default=list(peers))
    parser.add_argument("--profile", action="store_true", help="time each of opgraph's kernels too")
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for the builds")
    add_engine_options(parser)


def run(cases: Sequence[Case], args: Namespace) -> None:
    """Prints the times, and exits with an error if a contender fails or is wrong."""
    from runtime.gpu.device import driver

    entries = [(case, "opgraph") for case in cases]
    entries += dict.fromkeys((case.for_peers(), peer) for peer in args.against for case in cases)
    workers = Workers(entries, args)
    try:
        print(card := driver.current_target().name, f"medians of {TURNS} turns", sep="; ")
        results = [measure(case, workers, args.against, profile=args.profile) for case in cases]
        for entry in entries:
            workers.ask(entry, "check")
        verdicts = {f"{entry[0]}: {entry[1]}": workers.answer(entry) for entry in entries}
    finally:
        workers.close()
    print("", *(f"{name}: {verdict}" for name, verdict in verdicts.items() if verdict), sep="\n")
    if args.json:
        args.json.write_text(
            json.dumps({"card": card, "results": results, "checks": verdicts}, indent=2) + "\n"
        )
    if any(verdict is None or verdict.startswith("WRONG") for verdict in verdicts.values()):
        raise SystemExit("a contender failed, or gave wrong outputs")
