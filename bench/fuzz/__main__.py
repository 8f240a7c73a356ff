"""`make fuzz`. An input that breaks a target is saved under bench/results/."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["extproc"]):
    from testkit.fuzz_targets import TARGETS

RESULTS = Path("bench/results")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
parser.add_argument("--seconds", type=int, default=30, help="for each target")
parser.add_argument("--corpus", help=argparse.SUPPRESS)  # set for the child that runs one target
options = parser.parse_args()

if options.corpus:
    [name] = options.targets
    limits = [f"-max_total_time={options.seconds}", "-timeout=10", "-print_final_stats=1", "-verbosity=0"]
    atheris.Setup([name, options.corpus, f"-artifact_prefix={RESULTS}/{name}-", *limits], TARGETS[name].run)
    atheris.Fuzz()

RESULTS.mkdir(exist_ok=True)
broken = []
for name in options.targets:
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(TARGETS[name].seeds):
            Path(corpus, str(number)).write_bytes(seed)
        arguments = ["--targets", name, "--seconds", str(options.seconds), "--corpus", corpus]
        child = subprocess.run([sys.executable, "-m", "bench.fuzz", *arguments], capture_output=True)
    report = (child.stdout + child.stderr).decode(errors="replace")
    runs = report.partition("number_of_executed_units:")[2].split()[:1]
    print(f"{name}: {''.join(runs)} inputs, {'BROKEN' if child.returncode else 'no fault'}", flush=True)
    if child.returncode:
        broken.append(name)
        print(report[report.find("=== Uncaught") :][:1500])
sys.exit(f"broken: {', '.join(broken)}" if broken else 0)
