"""`ingest show`."""
