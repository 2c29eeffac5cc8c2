"""What the gateway and the searcher say to each other."""

from msgspec import Struct

from pipeline.core.settings import MongoSettings
from pipeline.definition.spec import JobInfo


class SearchSetup(Struct, frozen=True):
    """The searcher's first message. For another, it is started again."""

    mongo: MongoSettings
    info: JobInfo
    revision: str
    memory_bytes: int  # For the vectors.
    reranker: str


class ToSearch(Struct, frozen=True):
    number: int
    query: str
    vector: list[float]
    limit: int
    where: str  # Extended JSON.
    rerank: bool


class Searched(Struct, frozen=True):
    number: int
    status: int
    body: bytes | str  # The reply, or why there is none.
