"""Which frame each position of the stream holds: a pure function of config, metadata and seed."""
