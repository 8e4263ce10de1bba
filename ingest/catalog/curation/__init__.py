"""Evaluates the rules that select and weight frames: `drop_idle`, `where` and `frame_weight`.

In: a dataset's rules, rows and side tables. Out: each rule's flag or weight for every frame. No
video is opened.

    rules      The entry point. It reads the rules' columns, and caches the results on disk.
    idle       Implements `drop_idle`.
    parsing    Turns SQL into an `expression`, with `syntax`, `determinism` and `missing`.
    scope      Resolves an expression's names to columns, and builds the table of frames.
    evaluate   Runs the expressions in the DuckDB `engine`.
"""
