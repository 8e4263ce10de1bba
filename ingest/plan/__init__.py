"""Decides which frame is at each position of the stream, and records how far a run has come.

In: a `Catalog`, the seed, and optionally a saved data state. Out: a `Plan`, which maps positions
to (dataset, episode, frame), and the blocks of positions that each rank is to get. The order is a
pure function of the config, the metadata, the seed and that state.

    mixer          A position's dataset, and which of that dataset's draws it is.
    sharded_mixer  The same with several shards. Both deal `lanes` to the datasets.
    interleave     A draw's shard. `division` says which cohorts have their frames divided.
    order          A draw's frame, in shuffled `passes`. `weighted` is for frames with weights.
    plan           Combines those, from the start or from a saved state.
    matching       Finds each dataset's saved progress, in the `cohorts` of episodes it grew by.
    records        Notes how the frames were selected, so that a later start can tell what changed.
    changes        Carries progress over such a change. `remainder` orders the rest of that pass.
    notice         Tells the user what has changed.
    sizes          The sizes of GOP runs, grids and blocks.
    layout         The number of shards and the grid's shape, for the ranks that will read it.
    placement      Which columns of a global batch each node gets. `deal` numbers a rank's.
    rank_shard     Deals blocks to ranks. `work` lists a rank's, from the plan or from `samplers`.
    state          The data state. `state_io` reads it, and `migration` converts older ones.
    commits        Pins each hf:// dataset to one commit for a whole run.
    ranges         Sets of positions or draws. `frame_sets` holds frames in them.
    packing        Writes tables of integers as short text, and `state_packing` a large state.
"""
