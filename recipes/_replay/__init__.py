"""The steps of replay: rows, turns and contexts."""
