"""Starts or joins Ray, and finds what this process may use of its machine and its cluster."""
