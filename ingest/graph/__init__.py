"""The Ray Data graph, and its ends in Ray Train and torch. The only room that imports Ray."""
