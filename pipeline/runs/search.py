"""`pipeline search`: embeds a query as the job would, in this process, and ranks its results."""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
from msgspec.structs import replace
from pymongo.errors import PyMongoError

from pipeline.catalog import picking
from pipeline.catalog.entries import JobEntry, Recipe, read_entry
from pipeline.core import log
from pipeline.core.errors import (
    BadQuery,
    BadRecord,
    CannotFinish,
    PipelineError,
    UsageError,
    describe,
    user_traceback,
)
from pipeline.core.settings import JobSettings, Settings
from pipeline.definition.built_in import BuiltIn, built_in_of
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import JobSpec, spec_from_settings
from pipeline.host.gpus import CPU
from pipeline.host.threads import TORCH, users_count
from pipeline.models.cpu.runtime import for_single_inputs
from pipeline.models.revisions import revisions_of
from pipeline.mongo.client import Db, connect
from pipeline.mongo.documents import MERGED_FIELDS, marks_in
from pipeline.mongo.filters import as_failed_read
from pipeline.mongo.nearest import StoredVectors
from pipeline.mongo.values import vectors_as_lists
from pipeline.mongo.vector_batches import Array, Document, OtherVectors, as_matrix, cosines
from pipeline.records.identity import short_digest
from pipeline.records.stacking import as_array
from pipeline.runs.hits import RERANKED, Shown, check_request, reranked, shown_hit
from pipeline.runs.local_hooks import load_on, must
from pipeline.runs.server import mongo_settings
from pipeline.workers.runtimes.base import Runtime

_SAME_COSINE = 0.995  # Half precision stays above this. Another model is far below.
_CHECKED_HITS = 8


class _KeptModel(NamedTuple):
    made_by: tuple[JobSpec, str, str]
    job: Any
    built_in: BuiltIn
    runtime: Runtime


_kept: list[_KeptModel] = []  # It holds one at most.
_one_at_a_time = threading.RLock()  # Threads share that model.


class Search:
    """The query is embedded on the CPU: starting CUDA would take longer, and memory from a run."""

    def __init__(self, settings: Settings, spec: JobSpec | None) -> None:
        """Without a spec, the job is taken from the catalog."""
        self._settings, self._is_from_catalog = settings, spec is None
        self._bypasses_infer = False
        if spec:
            self._load(spec)

    def nearest(self, query: str, limit: int, where: Document, rerank: bool = False) -> list[Shown]:
        check_request(query, limit)
        with _one_at_a_time:
            hits = self._nearest(query, max(limit, RERANKED) if rerank else limit, where)
        if rerank:
            hits = reranked(hits, query, self.info, self._settings.search.reranker)
        return hits[:limit]

    def _nearest(self, query: str, limit: int, where: Document) -> list[Shown]:
        with self._stored(where) as stored:
            stored.check()
            hits = stored.nearest(self._embed_query(query), limit)
            self._report_gaps(stored)
            documents = stored.fetch([hit.id for hit in hits])
            if stored.unvouched or self._bypasses_infer:
                sample = documents[:_CHECKED_HITS] + stored.fetch(stored.unvouched)
                self._embed_again([each for each in sample if each], stored.name)
        found = zip(hits, documents, strict=True)
        return [shown_hit(hit.score, each, self._field) for hit, each in found if each]

    def _load(self, spec: JobSpec) -> None:
        self._spec, loaded = spec, LoadedJob(spec)
        self._job: Any = loaded.instance()
        self.info = loaded.info(self._job)
        built_in = built_in_of(self._job)
        if not (built_in and built_in.vector_field):
            raise UsageError(
                f"The job {self.info.name!r} cannot embed a query. search needs embed, "
                "embed-images or a subclass of one."
            )
        self._built_in, self._field = built_in, built_in.vector_field

    def _from_catalog(self, db: Db) -> tuple[JobEntry, Recipe]:
        entry = picking.embedding_entry(db, picking.named_by_flags(self._settings))
        recipe, given = picking.usual_recipe(db, entry), self._settings.job
        # A config file's options are those of its own job.
        extra = {} if given.use else given.options
        options = recipe.options | {"model": recipe.model} | extra
        job = JobSettings(recipe.job, entry.name, entry.collection, options=options)
        self._load(spec_from_settings(job))
        if extra.keys() <= {"query_prefix"}:  # The run may have named its model in another way.
            self.info = replace(self.info, made_with=recipe.made_with)
        return entry, recipe

    def _current_revisions(self, db: Db) -> frozenset[bytes] | None:
        """Pins the model to that of the results. Returns what their marks may say of it."""
        entry: JobEntry | None
        if self._is_from_catalog:
            entry, recipe = self._from_catalog(db)
            recipes = [recipe]
        else:
            name = picking.name_in_use(db, self.info, self._settings.job.name)
            self.info, entry = (
                replace(self.info, name=name),
                read_entry(db, self.info.collection, name),
            )
            recipes = list(filter(None, (entry.recipe, entry.earlier))) if entry else []
        if not (facts := self.info.built_in):
            return None
        stored = next((each.revision for each in recipes if each.model == facts.model), "")
        asked = stored if self._is_from_catalog else facts.revision
        if not (revision := revisions_of(facts.model, asked, stored, facts.task).chosen):
            return None
        self._built_in.pinned_revision = revision
        if entry:
            return entry.current_revisions(revision)
        return frozenset([short_digest(revision), b""])

    @contextlib.contextmanager
    def _stored(self, where: Document) -> Iterator[StoredVectors]:
        with mongo_settings(self._settings) as server:
            db = connect(server)
            try:
                revisions = self._current_revisions(db)
                yield (stored := StoredVectors(db, self.info, self._field, where, revisions))
            except OtherVectors as evidence:
                raise UsageError(
                    f"{stored.name} holds vectors that were made with another model or other "
                    f"options than this search has: {evidence}. Give search no --job or the same "
                    "flags as the run had, or run the job again to recompute them."
                ) from None
            except PyMongoError as error:
                raise as_failed_read(error, where) from None
            finally:
                db.client.close()

    def _load_model(self) -> None:
        """The latest one is kept for the next search, for as long as it is the same job's."""
        made_by = self._spec, self.info.source_hash, self._built_in.pinned_revision
        if _kept and _kept[0].made_by == made_by:
            _, self._job, self._built_in, self._runtime = _kept[0]
            return
        if _kept:
            _kept.clear()
            gc.collect()  # A job and its model refer to each other, and may be large.
        with must("The model would not load"):
            self._built_in.prepare()
        with for_single_inputs():
            self._runtime = load_on(CPU, self._job).runtime
        _kept.append(_KeptModel(made_by, self._job, self._built_in, self._runtime))

    def _embed_query(self, query: str) -> Array:
        self._load_model()
        with _explained("Cannot embed the query"):
            try:
                vector = self._vector_of(self._built_in.query_item(query))
            except LookupError:  # A subclass's `infer` may read fields that only a record has.
                if not self.info.embeds:
                    raise
                self._bypasses_infer = True
                vector = self._vector_of(self._built_in.query_item(query))
        if vector.ndim != 1 or not 0 < numpy.linalg.norm(vector) < numpy.inf:
            raise CannotFinish(f"The model gives the query no usable vector in {self._field!r}.")
        return vector

    def _vector_of(self, item: Any) -> Array:
        result: Any
        with self._runtime.lane(), _one_thread():
            if self._bypasses_infer or self.info.lean:
                result = self._built_in.columns(self._built_in.divide([item])[0])
            else:
                result = self._job.infer([item])
        row = result[self._field][0] if isinstance(result, dict) else result[0][self._field]
        return numpy.asarray(as_array(vectors_as_lists(row)), numpy.float64)

    def _report_gaps(self, stored: StoredVectors) -> None:
        if stored.unusable and not stored.compared:
            raise UsageError(
                f"No result in {stored.name} has a vector in {self._field!r}. If the run had "
                "--option into=FIELD, give search the same."
            )
        if stored.of_others:
            log.warn(
                f"left out {log.amount(stored.of_others, 'result')} that another model or other "
                "options made. The job has yet to compute them again, or they have failed."
            )
        if stored.unusable:
            left_out = log.amount(stored.unusable, "result")
            log.warn(
                f"left out {left_out} with no usable vector in {self._field!r}. `pipeline "
                "recompute` has them computed again."
            )
        elif not stored.compared:
            log.warn(f"no result in {stored.name} matches --where.")

    def _embed_again(self, documents: list[Document], collection: str) -> None:
        """Where no mark vouches for the vectors, see whether the job gives their texts the same."""
        agreements, merged = [], False
        for document in documents:
            item = self._built_in.stored_item(document)
            with _explained("Cannot embed a stored text"):
                vector = None if item is None else self._vector_of(item)
            if vector is not None:
                [cosine] = cosines(as_matrix([document.get(self._field)], len(vector)), vector)
                agreements += [bool(cosine >= _SAME_COSINE)] if numpy.isfinite(cosine) else []
            merged |= MERGED_FIELDS in marks_in(document).get(self.info.name, {})
        # A merged document's text may have been edited since, and a subclass may store another
        # text than it embeds.
        own_hooks = self._has_own("preprocess", "preprocess_batch", "lookup", "infer", "write")
        if any(agreements) and (all(agreements) or merged or own_hooks):
            return
        if self._bypasses_infer:
            raise UsageError(
                "The job's infer reads fields that a query lacks, and the stored texts do not show "
                "that it keeps the model's vectors as they are. Read those fields with .get()."
            )
        if agreements and not own_hooks:
            raise OtherVectors("their texts get other vectors now")
        if documents:
            log.warn(
                f"cannot tell whether the vectors in {collection} were made with this model and "
                "these options. If they were not, the ranking means nothing."
            )

    def _has_own(self, *hooks: str) -> bool:
        methods = (getattr(self._job, hook) for hook in hooks)
        return not all(each.__module__.startswith("pipeline.") for each in methods)


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """One query gains little from more, and beside a busy sync they spin waiting for each other."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(users_count(TORCH) or 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except BadRecord as error:
        raise BadQuery(f"{what}: {error}") from None
    except (Exception, SystemExit) as error:
        raise CannotFinish(f"{what}: {describe(error)}\n{user_traceback(error)}") from None
