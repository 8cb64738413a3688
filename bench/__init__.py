"""The load generator and its reports. docs/bench.md says how to use it."""
