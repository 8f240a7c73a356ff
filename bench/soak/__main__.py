"""`make soak`."""

import argparse
import sys

import uvloop

from bench.soak import abuse, fallbacks, growth, maintenance, sick_pods, silence, starved, traffic, upgrade
from bench.soak.checks import Checks

SCENARIOS = {
    "abuse": abuse,
    "growth": growth,
    "sick-pods": sick_pods,
    "silence": silence,
    "starved": starved,
    "fallbacks": fallbacks,
    "upgrade": upgrade,
    "maintenance": maintenance,
}
PARTS = ("traffic", *SCENARIOS)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--requests", type=int, default=100_000, help="traffic stops at this many requests")
parser.add_argument("--seconds", type=float, default=900, help="or after this long")
options = parser.parse_args()

checks = Checks()
for part in options.parts:
    print(f"\n{part.title()}, with simulated pods behind a real Envoy", flush=True)
    if part == "traffic":
        uvloop.run(traffic.run(checks, options.requests, options.seconds))
    else:
        uvloop.run(SCENARIOS[part].run(checks))
sys.exit(f"{checks.failed} checks failed" if checks.failed else 0)
