#!/bin/sh
# Make the benchmark peers' environments, DIR/maxtext and DIR/torch. UV names the uv to use.
set -eu

dir=${1:?usage: install.sh DIR}
uv=${UV:-uv}
python=$dir/maxtext/bin/python

# MaxText lists its requirements only under extras. Take the tpu extra's, less the TPU runtime.
"$uv" venv --no-project --allow-existing --python 3.14 "$dir/maxtext"
"$uv" pip install --python "$python" --no-deps maxtext==0.2.7
"$python" - >"$dir/maxtext/requirements.txt" <<'EOF'
import re
from importlib.metadata import requires

for line in requires("maxtext"):
    requirement, in_extra = re.subn(r"(;| and) extra == .tpu.$", "", line)
    if in_extra and not requirement.startswith("libtpu"):
        print(requirement)
EOF
"$uv" pip install --python "$python" -r "$dir/maxtext/requirements.txt" jax==0.12.1 jaxlib==0.12.1

"$uv" venv --no-project --allow-existing --seed --python 3.14 "$dir/torch"
"$dir/torch/bin/python" -m pip install torch==2.16.0 'transformers==5.27.*' accelerate gguf lm-eval==0.4.13 \
    trl==1.21.1 peft==0.22.0
# A generic build of llama.cpp is several times slower. This needs a C++ compiler.
CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
    "$dir/torch/bin/python" -m pip install --no-binary llama-cpp-python llama-cpp-python==0.3.38
