"""Communication between workers: collectives, sharding, and sequence and expert parallelism."""
