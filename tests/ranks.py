"""A rank that trains one run after another, as told on its input. Starting processes for each would take far longer."""

import json
import sys

import skimlm

DONE = "the run has ended"

if __name__ == "__main__":
    for line in sys.stdin:
        skimlm.train(*json.loads(line))
        print(DONE, flush=True)
