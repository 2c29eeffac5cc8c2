"""`/v1/search`. The job's own workers embed the query, and a process of its own does the rest.

That process holds the vectors in memory, but only to pick candidates. Each hit is then read from
MongoDB with the caller's filter, and scored from what was read. So a result that is gone or has
changed is never shown as it was, and a new one is found once its change has been heard of.
The rows that a narrow filter does not match are remembered, each until it changes.
"""
