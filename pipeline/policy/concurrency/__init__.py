"""Finds how many calls a remote server should get at once. It has no I/O and no clock.

Servers show their limits in three ways, and there is a rule for each.

**Some queue without limit,** and never refuse. Their latency says little, since it follows the
length of an answer and rises with useful batching. So the limit is multiplied for one round of
calls, and stays there only if throughput has grown. That is `trials`.

**Some refuse calls past a number at once.** A refusal lowers the limit to the calls that were
accepted, and one more is tried now and then. That is in `limiter`, which also picks the rule.

**Some refuse calls past a rate.** That shows when a call is refused in less company than others
were accepted in. Then the calls are spaced in time, by `pacing`.
"""
