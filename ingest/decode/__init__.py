"""Turns compressed packets and image files into pixels. The only room that needs FFmpeg."""
