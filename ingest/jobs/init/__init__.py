"""`ingest init`."""
