"""Running programs: the executor, its feeds, and profiles."""
