"""`python -m pgsluice` is the `pgsluice` command."""

import runpy
import sys
from importlib.util import find_spec

if __name__ == "__main__":
    if find_spec("pgsluice_ops") is None:
        sys.exit("error: only the producer library is installed: the command comes with the whole of pgsluice")
    # By name, since the library itself imports nothing of the service.
    runpy.run_module("pgsluice_ops", run_name="__main__")
