"""Statistics of a mixture's numbers. `scan` computes them, for `ingest stats` and the launchers."""
