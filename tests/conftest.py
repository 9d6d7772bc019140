import os
import tempfile

import hypothesis
import jax
import pytest

from llm import hardware
from tests.support import write_run

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25)
hypothesis.settings.load_profile("quick")

_cache = tempfile.TemporaryDirectory(prefix="ropewalk-tests-")
os.environ["ROPEWALK_CACHE"] = _cache.name
hardware.start()


@pytest.fixture(autouse=True)
def use_devices(monkeypatch):
    """Tests see one of the 8 simulated devices, until they ask for more."""

    def use(count):
        monkeypatch.setattr(hardware, "devices", lambda: jax.devices()[:count])

    use(1)
    return use


@pytest.fixture
def run_file(tmp_path):
    return write_run(tmp_path)
