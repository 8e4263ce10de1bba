"""Calls MODULE:FUNCTION with JSON arguments, and writes its result to a file: see processes.py.

It imports nothing else, so that the function decides what is loaded before its clock starts.
"""

import json
import pkgutil
import sys
from pathlib import Path

if __name__ == "__main__":
    function, arguments, result_file = sys.argv[1:]
    result = pkgutil.resolve_name(function)(**json.loads(arguments))
    Path(result_file).write_text(json.dumps(result))
