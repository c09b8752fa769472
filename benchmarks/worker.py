"""One contender in a process of its own: worker.py MODULE:FUNCTION INPUTS RESULT.

The function takes the inputs as keywords and returns what to time. Each line on standard input
gives it a turn, which is answered with the seconds of a call.
"""

import importlib
import os
import sys
import time

import numpy as np

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # whatever a peer prints stays out of the answers
module, function = sys.argv[1].split(":")
with np.load(sys.argv[2]) as file:
    inputs = {name: x if x.ndim else x.item() for name, x in file.items()}
run = getattr(importlib.import_module(f"contenders.{module}"), function)(**inputs)
print("ready", file=answers)
for turn, _ in enumerate(sys.stdin):
    # Short calls are repeated, since the last contender's threads may still be spinning.
    seconds = []
    while not seconds or (turn and sum(seconds) < 0.3):
        result = None  # so that two results are never held at once
        start = time.perf_counter()
        result = run()
        if "jax" in sys.modules:
            sys.modules["jax"].block_until_ready(result)
        seconds.append(time.perf_counter() - start)
    print(np.median(seconds), file=answers)
np.savez(sys.argv[3], **result)
