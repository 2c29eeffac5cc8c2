"""The real scheduler, with a fake pool and a fake clock, under seeded faults.

`python -m tests.scheduler.simulation FAULTS` runs seeds until that many faults have been dealt.
"""
