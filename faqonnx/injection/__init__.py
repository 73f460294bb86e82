"""Running a model under faults."""
