"""One process of a job that compares the gradients on some meshes with one device's."""

import json
import sys

from llm import hardware
from llm.sharding import MeshConfig
from tests.support import assert_trees_close
from tests.training.test_meshes import gradients

hardware.start()
for name, sizes in json.loads(sys.argv[1]):
    assert_trees_close(gradients(name, MeshConfig(**sizes)), gradients(name, MeshConfig()))
    print("same")
