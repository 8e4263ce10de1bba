"""Starts or joins Ray. The loader's settings come in, and a connection and a pool's size go out.

address.py          Finds the address of a cluster to join.
start.py            Decides whether to join a cluster or to start a private Ray on loopback.
session.py          Calls `ray.init`, and leaves the process's signals and environment alone.
environment.py      Keeps a change to the environment from crashing another thread.
spawn.py            Starts Ray's processes without forking the trainer.
interpreter_exit.py Makes the process's exit wait for threads that are starting or calling Ray.
shared_ray.py       Lets the ranks of one node share a Ray, which head_process.py runs.
health.py           Detects that Ray has died, and keeps the trainer alive to save a checkpoint.
cleanup_process.py  Kills what is left of a private Ray when the trainer exits.
resources.py        A snapshot of the cluster's CPUs and GPUs.
pool.py             Sizes and places a pool of workers, from that snapshot.
homes.py            Keeps the workers of a sharded plan on the nodes that have their frames.
tasks.py            Runs the parts of a one-off job, such as `ingest check`, as Ray tasks.
failures.py, logs.py, ray_internals.py   Ray's errors, its log lines and its private names.
"""

import logging

# In a notebook, importing Ray logs advice to install ipywidgets, before logs.py can hide anything.
logging.getLogger("ray.widgets.util").addFilter(lambda record: record.levelno > logging.INFO)
