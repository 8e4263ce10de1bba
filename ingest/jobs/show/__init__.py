"""`ingest show`: a run's sample log or a config comes in, and a page of samples goes out.

run        The public function. It chooses the step, and which batches get pictures.
spikes     Finds the step at which the loss rose most.
source     Opens the datasets and the plan as they were when a stretch of the run began.
rebuild    Makes a logged batch again, and compares it with its checksum.
outliers   Scores how far each sample's numbers are from the rest of its step.
exclusions Finds which episodes an override can still leave out.
report     The result, of `batches`. `page` lays it out, with `drawing` and page.html.
"""
