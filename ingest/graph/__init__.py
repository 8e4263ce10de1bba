"""The Ray Data graph: a source that lists blocks, and a pool of workers that make them.

    The trainer's process   `stream.py` describes a graph, `build.py` makes a Ray Dataset of it, and
                            `execution.py` runs that and hands its blocks to `delivery/`.
    The source, an actor    `source.py` emits a ticket for each block.
    The gate, an actor      `gate.py` paces the source, and tells a worker its ticket's block.
    The workers, actors     `worker.py` makes a block with `samples/maker.py`.

Only the workers and the trainer's process ever hold a sample's bytes.
"""
