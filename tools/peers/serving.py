"""The loops of benchmark workers. They need no package, so any peer can run them."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

SETTINGS = json.loads(sys.argv[1])


def serve(version: str, *works: Callable[..., dict[str, Any]]) -> None:
    by_name = {work.__name__: work for work in works}
    print("RESULT", json.dumps({"version": version}), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print("RESULT", json.dumps(by_name[request.pop("work")](**request)), flush=True)


class Turns:
    """Holds a training loop between two steps until the benchmark asks for more."""

    def __init__(self, version: str, warm_steps: int = 3) -> None:
        self._result: dict[str, Any] = {"version": version, "examples": 0}
        self._left, self._started = warm_steps, time.perf_counter()

    def after_step(self, examples: int) -> None:
        self._result["examples"] += examples
        self._left -= 1
        if not self._left:
            self._result["seconds"] = time.perf_counter() - self._started
            print("RESULT", json.dumps(self._result), flush=True)
            if not (line := sys.stdin.readline()):
                os._exit(0)
            self._result["examples"], self._left, self._started = 0, int(line), time.perf_counter()
