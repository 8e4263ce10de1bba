"""Makes a block of finished samples: read, decode, values and padding, without Ray."""
