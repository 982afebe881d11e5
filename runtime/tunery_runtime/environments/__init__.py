"""The `build` task: makes a user's environment in the cluster's cache, beside the worker."""
