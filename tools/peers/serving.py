"""The loop of a worker of benchmark_inference.py. It needs no package, so any peer can run it."""

import json
import sys
from collections.abc import Callable
from typing import Any

SETTINGS = json.loads(sys.argv[1])


def serve(version: str, *works: Callable[..., dict[str, Any]]) -> None:
    by_name = {work.__name__: work for work in works}
    print("RESULT", json.dumps({"version": version}), flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print("RESULT", json.dumps(by_name[request.pop("work")](**request)), flush=True)
