"""Expert parallelism under any engine: whether to use it, and which rank runs which experts."""
