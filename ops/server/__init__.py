"""What makes a service of an engine and an app: its life, its front door, its socket and its process."""
