"""The ways to choose a request's tokens. Each folder has one way's parts for three stages."""
