//! Types that the service, the worker and the run folder share.
