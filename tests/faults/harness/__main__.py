"""The long mode. Exits 0 only if every promise held."""

import argparse
import itertools
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from random import Random

from faults.harness import schedule
from faults.harness.run import run
from faults.harness.world import World
from support import QUEUES

parser = argparse.ArgumentParser(prog="python -m faults.harness", description=__doc__)
parser.add_argument("--queue", choices=QUEUES, default="redis")
parser.add_argument("--minutes", type=float, default=15, help="no fault starts after this long")
parser.add_argument("--seed", type=int, default=1, help="decides the writes and the order of faults")
parser.add_argument("--rate", type=int, default=1000, help="writes a second, from all producers")
parser.add_argument("--log", type=Path, default="/dev/null", help="a file for the services' output")
options = parser.parse_args()
# A signal can land between the creation of one of the library's coroutines and its first step.
warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)

with (
    options.log.open("a") as log,
    World(options.queue, options.seed, options.rate, log, patient=True) as world,
):
    deadline = time.monotonic() + 60 * options.minutes
    rounds = schedule.endless(options.queue, Random(options.seed))
    report = run(world, itertools.takewhile(lambda _: time.monotonic() < deadline, rounds), partial(print, flush=True))
print(report)
sys.exit(1 if report.verdict.violations else 0)
