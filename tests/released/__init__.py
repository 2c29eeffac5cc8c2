"""What a released version stored and offered, which every later one must still read and offer.

`python -m tests.released.record SOURCE NAME` runs the release in the folder SOURCE on `project/`,
and saves what it wrote in `recordings/NAME/`. Never edit a recording or its jobs.
"""
