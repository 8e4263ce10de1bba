"""Sizes past which input is refused. Each is far above real use; docs/datasets.md lists them."""

INFO_BYTES = 16 << 20
TABLE_BYTES = 1 << 30
VIDEO_INDEX_BYTES = 256 << 20
FILE_FRAMES = 20_000_000
WINDOW_STEPS = 4096
WINDOW_REACH = 1_000_000
IMAGE_SIDE = 8192
VECTOR_WIDTH = 65_536
BATCH_BYTES = 16 << 30
SAMPLE_BYTES = 1 << 30
EXPRESSION_LETTERS = 100_000
