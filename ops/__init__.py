"""Everything that runs the engine for others: the commands, the servers, their logs and the benchmark."""
