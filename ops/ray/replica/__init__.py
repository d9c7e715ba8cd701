"""A replica, which is one engine as a deployment, and the log that keeps all replicas' catalogs equal."""
