"""Where a step runs: streams of work, ordered by fences."""
