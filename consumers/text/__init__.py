"""The worker's side of the text workload: sampling episodes from a language model.

`actor` is the entry point. `rollouts` runs one coroutine from `episodes` for each task, on the `episode_thread`. An
episode awaits its `sampler`, whose turns the `scheduler` batches onto one of the `engines`. `records` packs the result.
"""
