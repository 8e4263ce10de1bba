"""python -m train CONFIG [key=value …], which is the same as `ingest train`."""

import sys

from ingest.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    main()
