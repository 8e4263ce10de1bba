"""Turns pictures into the pixels of a block.

In: an `EpisodeSlice`'s packets, image files and arrays. Out: the block's camera arrays, filled at
each stream's size, and new entries in the frame cache.

    schedule  Shares a block's tasks with the node's other workers, and `threads` among threads.
    decoding  Decodes one task.
    pixels    Converts colour and depth.
    orientation
              Rotates and flips a frame.
    fit       Scales, pads and crops a frame. `resize` offers that to users.
    scaler    Names the torch that scales, without importing it.
    canvas    Provides the arrays.
"""
