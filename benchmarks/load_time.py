"""Processor time to load a long model and run it once, which should grow linearly with its nodes.

python -m benchmarks.load_time 2000 20000
"""

import sys
import time

import gpufsa
from tests.graphs import residual_chain

print("nodes   load  first run")
for nodes in [20, *map(int, sys.argv[1:])]:  # The first takes the cost of imports.
    model = residual_chain(nodes)
    data, start = model.proto().SerializeToString(), time.process_time()
    with gpufsa.InferenceSession(data, fallback=False) as session:
        loaded = time.process_time()
        session.run(None, model.feeds)
        print(f"{nodes:>5} {loaded - start:>5.1f} s {time.process_time() - loaded:>7.1f} s")
