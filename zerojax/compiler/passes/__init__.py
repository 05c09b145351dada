"""Rewrites of a traced step, one feature each. `compiler.program` gives their order."""
