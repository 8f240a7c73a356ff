"""What the tests and the benchmarks share."""

import os
import sys

# They start hundreds of Python processes, and one that may keep no bytecode spends most of its start
# compiling. Many container images forbid it, so allow it, but only inside the virtualenv.
sys.pycache_prefix = os.path.join(sys.prefix, "pycache")
sys.dont_write_bytecode = False
os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
