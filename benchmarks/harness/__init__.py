"""What the benchmarks run on: contenders, modelled clusters, measurements and the report."""
