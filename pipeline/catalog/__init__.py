"""The catalog: for each job name and collection, what its results are of.

It lies in the database that holds the results, and says what the digests in their marks stand for.
The marks stay the only checkpoint, so a catalog that is lost, stale or not writable never makes a
result wrong. Nothing in it is ever imported or run.
"""
