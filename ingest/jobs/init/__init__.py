"""`ingest init`: datasets come in, and a commented config that trains goes out.

`run.py` takes these steps in order:

1. `locations.py` finds and names the datasets, and chooses the run's folders.
2. `survey.py` lists each dataset's candidates for the cameras, the state and the action.
3. `streams.py` drafts the streams, with `timing.py` and `orders.py`.
4. `trial.py` runs `check` on the draft. A feature or a dataset that fails is left out, and the
   draft is made again.
5. `finish.py` adds the validation split and the statistics groups. `recordings.py` adds the
   task and the `pictures` of raw recordings, for which it may ask the user.
6. `render.py` writes the config with the comments that the steps left in `draft.py`.
"""
