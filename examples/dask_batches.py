"""Batch inference on Dask distributed, with one session on each worker.

python examples/dask_batches.py model.onnx inputs.npy outputs.npy [--scheduler ADDRESS]
"""

import argparse

import numpy as np
from distributed import Client

import gpufsa


def run_batch(session, batch):
    return session.run(None, {session.get_inputs()[0].name: batch})[0]


def predict(client, session, inputs, batch_size):
    # Dask's memory manager would drop a worker's copy as spare, and the worker would load it again.
    managed = client.amm.running()
    client.amm.stop()
    try:
        # Each worker unpickles the session once, onto its own device, and its tasks share that copy.
        shared = client.scatter(session, broadcast=True, hash=False)
        batches = client.scatter([inputs[i : i + batch_size] for i in range(0, len(inputs), batch_size)])
        return np.concatenate(client.gather([client.submit(run_batch, shared, batch) for batch in batches]))
    finally:
        if managed:
            client.amm.start()


def local_cluster():
    return Client(host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("model", "inputs", "outputs"):
        parser.add_argument(name)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--scheduler", help="a cluster's address; without it, two local workers start")
    options = parser.parse_args()
    session, inputs = gpufsa.InferenceSession(options.model), np.load(options.inputs)
    with Client(options.scheduler) if options.scheduler else local_cluster() as client:
        np.save(options.outputs, predict(client, session, inputs, options.batch_size))


if __name__ == "__main__":
    main()
