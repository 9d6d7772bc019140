"""`ropewalk`, with the faults and spies that the environment asks for."""

import os
import sys
import time

from llm.cli.main import main
from llm.data import batches, encoding
from llm.training import loop

if "FAKE_BUCKETS" in os.environ:
    from tests import bucket

    bucket.install()

if fault := os.environ.get("FAULT"):
    launch = loop._Loop._launch

    def faulty(self, step, *others):
        if step == 4:
            time.sleep(3600 * (fault == "hang"))
            raise RuntimeError("a cosmic ray")
        return launch(self, step, *others)

    loop._Loop._launch = faulty

if "SPY" in os.environ:
    encoding.CHUNK_LENGTH = 300

    def spy(module, name):
        original = getattr(module, name)
        setattr(module, name, lambda *a: (sys.stderr.write(f"<{name}>"), original(*a))[1])

    spy(encoding, "_encode")
    spy(batches, "packed_row")

main()
