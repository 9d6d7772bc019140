"""The peers' fast type, which is Ropewalk's default too: bfloat16 only where it is native."""

from pathlib import Path

BFLOAT16 = Path("/dev/nvidiactl").exists() or "avx512_bf16" in Path("/proc/cpuinfo").read_text()
DTYPE = "bfloat16" if BFLOAT16 else "float32"
