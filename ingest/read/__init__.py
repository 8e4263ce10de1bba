"""Reads the rows and the compressed video that planned samples need, and checks their sync."""
