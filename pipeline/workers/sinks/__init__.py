"""Where results go. A kind of sink is a file here, and a line in `sink_for`."""

from functools import lru_cache

from pipeline.definition.spec import JobInfo
from pipeline.protocol.messages import Destination, Respond, Return
from pipeline.workers.sinks.base import Sink
from pipeline.workers.sinks.caller import Caller, JsonCaller
from pipeline.workers.sinks.hook import Hook
from pipeline.workers.sinks.in_place import InPlace
from pipeline.workers.sinks.merge import Merge
from pipeline.workers.sinks.replace import Replace


@lru_cache(16)
def sink_for(info: JobInfo, destination: Destination) -> Sink:
    if isinstance(destination, Return):
        return Caller(info)
    if isinstance(destination, Respond):
        return JsonCaller(info)
    if destination.in_place:
        return InPlace(info, destination.stamp, destination.in_place)
    if info.custom_write:
        return Hook(info, destination.stamp)
    if info.merge:
        return Merge(info, destination.stamp)
    return Replace(info, destination.stamp)
