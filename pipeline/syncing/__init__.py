"""Keeps a job's results in step with a source. (`pipeline.sync` is the function, hence the name.)

A *pass* reads the whole source, and is the truth. An *event*, from a change stream or from the
kernel, is only a hint that something should be read again. So a stream also makes a pass now and
then, and no case that its events miss lasts for ever. Three questions decide everything else.

**When is a bookmark valid?** A bookmark is a place in the change stream. It says: apart from the
changes after this place, the results are whole. That is true only once a pass has gone through
with nothing withheld, while the stream was being followed. It stops being true on any *doubt*: the
stream is lost, a collection is dropped, the job's options change, `recompute` is run, or a removal
has to be put off. Then a pass is *owed*, the bookmark is erased, and the lag grows until a pass has
gone through. `state` is that table. The place itself never passes a change that has no outcome
yet, which `backlog` sees to.

**Who holds an id?** Two versions of one document must not be under way at once, or the older might
land last. So the pass and the stream read in turns, and each holds the ids that it has read until
their block is done. The other leaves those alone. A pass that ends early lets go of all its ids,
once none of its work is under way. That is `holds`.

**What may be removed?** Only results whose marks name this source, or a source that it has
inherited by holding over half of its keys. A pass decides that before it writes anything, and
removes nothing if the source looks damaged, or if the guard finds that too much would go. That is
`removal`. A stream removes only once a pass has settled which results are this source's.

Those four modules are pure, and `tests/sync/simulation` drives them. The others do the I/O:
`mirror` runs the passes, `changes` follows the stream, and `sweeping` applies `removal` to a pass.
"""
