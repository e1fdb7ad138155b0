"""The run folder: results that are computed once, here or on Ray. It knows no question."""
