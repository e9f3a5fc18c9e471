"""Runs our graphs as XLA programs, through JAX. Importing any module here needs the extra `xla`."""
