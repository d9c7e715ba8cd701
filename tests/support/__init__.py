"""What tests share: tiny checkpoints, and ways to run and watch an engine."""
