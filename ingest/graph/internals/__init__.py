"""Every use of Ray's private API. tests/graph/test_stream.py covers each."""
