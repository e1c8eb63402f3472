"""Seconds from starting Python to a model's first answer."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_STARTS = 5
_PROGRAM = """
import sys, time, numpy, gpufsa
session = gpufsa.InferenceSession(sys.argv[1], sys.argv[3], fallback=False)
session.run(None, dict(numpy.load(sys.argv[2])))
print(time.time())
"""


def first_answer(model: Path, feeds: Path, device: str) -> dict[str, float]:
    """With empty kernel caches, and then with those that this left."""
    seconds = []
    with tempfile.TemporaryDirectory() as cache:
        folders = dict.fromkeys(("GPUFSA_CACHE_DIR", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"), cache)
        # An installed package has its bytecode, which a checkout or a read-only environment may lack.
        folders |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{cache}/bytecode"}
        subprocess.run(
            [sys.executable, "-c", "from gpufsa import InferenceSession"],
            env=os.environ | folders,
            check=True,
        )
        for _ in range(1 + WARM_STARTS):
            start = time.time()
            command = [sys.executable, "-c", _PROGRAM, str(model), str(feeds), device]
            seconds.append(float(subprocess.check_output(command, env=os.environ | folders)) - start)
    return {"cold": seconds[0], "warm": statistics.median(seconds[1:])}
