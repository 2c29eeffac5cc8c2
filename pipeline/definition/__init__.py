"""A job as users define it: the class, functions as a job, loading, checks and shipping."""
