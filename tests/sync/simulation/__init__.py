"""A seeded model test of sync: its real state table, backlog, holds, guard and catalog entries,
with a model of the server, and users who do what users do.

`python -m tests.sync.simulation STEPS` runs seeds until that many steps have been taken.
"""
