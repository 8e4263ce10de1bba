"""Normalisation statistics: a mixture comes in, and each stream's moments and quantiles go out.

`scan.py` computes them. `files.py` is `ingest stats`, which writes them for each statistics group.
`pooled.py` is `pooled_statistics`, which returns one set to a trainer that normalises by itself.
"""
