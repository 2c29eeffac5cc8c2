"""Made-up hosts and devices, sized by the real `Sizer` and `Pace`.

`python -m tests.scheduler.sizing 300` prints the figures of docs/sizing.md.
"""
