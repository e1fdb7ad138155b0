"""Models × tasks × templates × seeds: in one process, in shards, or on Ray."""
