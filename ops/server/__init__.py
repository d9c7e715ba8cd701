"""What every server has, whatever its transport: options, a lifecycle, access control and metrics."""
