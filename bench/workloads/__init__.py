"""One module per workload, each with `run(setup) -> list[Table]`."""
