"""What the live benchmarks run on: contenders, measurements and the report."""
