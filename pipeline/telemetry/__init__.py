"""What an engine reports: events, statistics and latencies."""
