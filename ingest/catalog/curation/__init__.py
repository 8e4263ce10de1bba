"""Judges each frame by its content: `drop_idle`, `where` and `frame_weight`. Opens no video."""
