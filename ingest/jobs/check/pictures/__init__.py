"""Judges cameras by their pictures: when the joints move, the pixels move. Only arithmetic."""
