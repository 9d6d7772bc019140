"""Breaks a training job at random moments, and checks that it ends on the unbroken run's losses.

python tools/fault_drill.py --faults 50 --processes 2

Linux only. It moves into namespaces of its own, where it has a small disk to fill, no network, and
no other processes.
"""

import argparse
import collections
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

FAULTS = ("kill", "stop", "SIGTERM", "full disk", "flipped bit")
TIMEOUT = 15  # seconds without progress that the job itself allows
DEADLINE = 120  # seconds after a fault, past which the job is taken to hang
_MOST_STEPS = 12  # before a fault
_APART = "unshare --map-root-user --mount --net --pid --fork --kill-child --mount-proc"


class Drill:
    def __init__(self, folder: Path, processes: int, steps: int, seed: int) -> None:
        self.random, self.disk, self.log = random.Random(seed), folder / "disk", folder / "log"
        self.run, self.start_seconds = self.disk / "run", 0.0
        self.flipped: set[tuple[Path, int]] = set()
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "none", self.disk], check=True)
        words = [f"{self.random.randrange(300):x}" for _ in range(40_000)]
        for name, part in {"a": words[:30_000], "b": words[30_000:]}.items():
            (folder / name).write_text(" ".join(part))
        sources = [{"path": str(folder / n), "weight": w} for n, w in {"a": 2, "b": 1}.items()]
        config = {
            "run_dir": str(self.run),
            "data": {"train": sources, "separator": " 1 "},
            "tokenizer": {"vocab_size": 512},
            "model": {"width": 64, "layers": 1, "heads": 2, "dropout": 0.1},
            "train": {"steps": steps, "batch_size": 4 * processes, "seq_len": 256},
            "mesh": {"fsdp": processes},
            "checkpoint": {"every": 5, "keep": 3},
        }
        (folder / "run.yaml").write_text(json.dumps(config))
        self.command = [sys.executable, "-m", "llm", "launch", f"--processes={processes}"]
        self.command.append(str(folder / "run.yaml"))
        os.environ.update(ROPEWALK_CACHE=str(folder / "cache"), ROPEWALK_TIMEOUT=str(TIMEOUT))

    def start(self, *overrides: str) -> psutil.Popen:
        with self.log.open("w") as log:
            return psutil.Popen([*self.command, *overrides], stdout=log, stderr=log)

    def finish(self, run_dir: Path) -> list[tuple[float, ...]]:
        if self.start(f"run_dir={run_dir}").wait():
            sys.exit(f"the job failed with no fault:\n{self.log.read_text()}")
        rows = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        return [(row["step"], row["loss"], row["grad_norm"]) for row in rows]

    def inject(self, fault: str) -> tuple[str, float]:
        """When the fault came, and the seconds that the job then took to end."""
        job, began = self.start(), time.monotonic()
        if self.start_seconds and fault != "full disk" and self.random.random() < 0.2:
            moment = "start-up"
            time.sleep(self.random.uniform(0.05, 0.9) * self.start_seconds)
        else:
            self._wait(job, lambda: "] step " in self.log.read_text())
            self.start_seconds = time.monotonic() - began
            wanted = self._rows() + self.random.randrange(_MOST_STEPS)
            self._wait(job, lambda: self._rows() >= wanted)
            time.sleep(self.random.uniform(0, 0.1))
            moment = "a save" if any(self.run.glob("checkpoints/.unfinished*")) else "a step"
        self._wait(job, job.children)
        worker, began = self.random.choice(job.children()), time.monotonic()
        if fault == "full disk":
            with contextlib.suppress(OSError), (self.disk / "ballast").open("wb", 0) as ballast:
                while True:
                    ballast.write(bytes(1 << 20))
        elif fault == "SIGTERM":
            self.random.choice([job, worker]).terminate()
        else:
            worker.send_signal(signal.SIGSTOP if fault == "stop" else signal.SIGKILL)
        try:
            status = job.wait(DEADLINE)
        except psutil.TimeoutExpired:
            sys.exit(f"the job hangs after {fault} in {moment}:\n{self.log.read_text()}")
        said = self.log.read_text()
        if fault == "SIGTERM" and moment != "start-up" and "saved step" not in said:
            sys.exit(f"SIGTERM did not save:\n{said}")
        if not status or (fault == "full disk" and "No space left" not in said):
            sys.exit(f"{fault} in {moment} ended with status {status}, and no cause:\n{said}")
        (self.disk / "ballast").unlink(missing_ok=True)
        if fault == "flipped bit":
            self._flip_a_bit()
        return moment, time.monotonic() - began

    def _flip_a_bit(self) -> None:
        """In the latest checkpoint, if an earlier one is sound."""
        folders = [
            (path, path.stat().st_ctime_ns) for path in sorted(self.run.glob("checkpoints/0*"))
        ]
        if not set(folders[:-1]) - self.flipped:
            raise LookupError
        self.flipped.add(folders[-1])
        files = [path for path in folders[-1][0].rglob("*") if path.is_file()]
        (file,) = self.random.choices(files, [path.stat().st_size ** 0.5 for path in files])
        content = bytearray(file.read_bytes())
        content[self.random.randrange(len(content))] ^= 1 << self.random.randrange(8)
        file.write_bytes(content)

    def _rows(self) -> int:
        return (self.run / "metrics.jsonl").read_text().count("\n")

    def _wait(self, job: psutil.Popen, ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + DEADLINE
        while not ready():
            if job.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the job did not get going:\n{self.log.read_text()}")
            time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if "DRILL_FOLDER" not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            command = [*_APART.split(), sys.executable, *sys.argv]
            sys.exit(subprocess.call(command, env=os.environ | {"DRILL_FOLDER": folder}))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    scratch, steps = Path(os.environ["DRILL_FOLDER"]), 40 + _MOST_STEPS * arguments.faults
    drill = Drill(scratch, arguments.processes, steps, arguments.seed)
    unbroken, ends, fallbacks = drill.finish(scratch / "unbroken"), collections.defaultdict(list), 0
    for fault in itertools.islice(itertools.cycle(FAULTS), arguments.faults):
        while True:
            with contextlib.suppress(LookupError):  # there was no checkpoint to spare yet
                moment, seconds = drill.inject(fault)
                break
        ends[fault].append(seconds)
        fallbacks += "falling back" in drill.log.read_text()
        print(f"{fault} in {moment}: ended after {seconds:.1f} s", file=sys.stderr)
    if drill.finish(drill.run) != unbroken:
        sys.exit("the losses differ from the unbroken run's")
    fallbacks += "falling back" in drill.log.read_text()
    print(
        f"All {steps} losses and gradient norms equal the unbroken run's. Fallbacks: {fallbacks}."
    )
    for fault, times in ends.items():
        print(f"{fault}: {len(times)} times, ended within {max(times):.1f} s")


if __name__ == "__main__":
    main()
