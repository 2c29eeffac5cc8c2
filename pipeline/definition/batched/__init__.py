"""`pipeline.batched`: joins the calls that many records make to one function.

The records of a batch take turns. Each runs until it calls a batched function, and waits there. One
call is then made for all, and each record goes on with its own rows. That equals the plain loop on
two conditions, and calls are joined only while both seem to hold.

**The records change nothing that they share.** `changes` reads the bytecode for stores, `watch`
compares what is shared before and after each turn, and `blocks` looks for open `with` blocks.

**A row of the result depends only on its own row of the arguments.** `joining` checks that by
calling the function again for single callers, unless `effects` finds that this would do harm.

A record is never started again on our account, as it may already have had an effect.
"""
