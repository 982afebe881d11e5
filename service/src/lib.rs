//! What things mean: access, files, jobs, the queue and models.
