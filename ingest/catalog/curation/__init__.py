"""Evaluates the rules that select and weight frames: `drop_idle`, `where` and `frame_weight`.

In: a dataset's rules, rows and side tables. Out: `RuleResults`, with a flag or a weight for each
frame. No video is opened.

    rules          The entry point. It caches the results on the node's disk.
    scan           Reads the columns that the rules need, and runs the rules on them.
    idle           Implements `drop_idle`.
    parsing        Turns SQL into an `expression`, with `syntax`, `determinism` and `missing`.
    scope          Resolves an expression's names to columns, and builds the table of frames.
    evaluate       Runs the expressions in the DuckDB `engine`.
    cancellation   Lets Ctrl-C stop an evaluation in another thread.
"""
