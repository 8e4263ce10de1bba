"""Normalisation statistics: their arithmetic, their file, and the checks that they still apply.

In: arrays of values, or a norm_stats.json. Out: mergeable moments and exact quantiles, and a
`Normaliser` for each stream. `jobs/stats` scans the datasets with these, for `ingest stats`, the
built-in trainer and the launchers alike.
"""
