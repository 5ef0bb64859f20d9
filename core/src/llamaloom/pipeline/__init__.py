"""Runs the steps of a TOML file over records. docs/pipelines.md describes the file.

`definition` checks the file, and `job` runs it: `records` reads rows, `flow` takes many at once
through the steps and their `models` (here, or on a `cluster`), and the `journal` notes each result
before it is written. `step_model` takes from `answers` what an earlier run computed.
"""
