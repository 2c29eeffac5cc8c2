"""The `prompt` job's options, what it reads and what it stores."""

from collections import Counter
from collections.abc import Collection
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from pipeline.core.errors import BadRecord, CannotFinish, RetryLater, UsageError, suggestion
from pipeline.definition.built_in import BuiltInFacts, is_our_code
from pipeline.definition.job import Job
from pipeline.jobs.base import KeepingBuiltIn, check_into
from pipeline.jobs.prompt.template import PromptTemplate
from pipeline.jobs.reading import FILE_TEXT, document_of
from pipeline.models.remote import Endpoint
from pipeline.records.files import FileRecord
from pipeline.records.identity import MISSING, field

if TYPE_CHECKING:
    from pipeline.jobs.prompt.chat import Chat
    from pipeline.jobs.prompt.schema import Schema


class BuiltInPrompt(KeepingBuiltIn):
    task = "prompt"
    input_key = "messages"
    _chat: "Chat | None" = None

    def facts(self) -> BuiltInFacts:
        job, is_subclass = self.job, not is_our_code(type(self.job))
        names = () if is_subclass else ("into", "max_tokens", "temperature", "keep")
        return BuiltInFacts(
            task=self.task,
            model=job.model,
            revision="",
            is_subclass=is_subclass,
            options=msgspec.json.encode({x: vars(job)[x] for x in names if x in vars(job)}),
            input_fields=tuple(self._fields) if is_our_code(job.preprocess) else (),
            name_when_merging=self.name_when_merging(job.into),
            url=job.url,
            schema=self._schema.text if self._schema else "",
        )

    def check_options(self) -> None:
        job = self.job
        if not job.url or not job.prompt:
            raise UsageError(
                "The prompt job needs the options url and prompt, as in --option "
                "url=http://localhost:8000/v1 --option 'prompt=Sum this up: {text}'"
            )
        Endpoint(job.url)
        if not self._fields:
            raise UsageError("The option prompt names no field, so every record would be alike.")
        if job.max_tokens is not None and job.max_tokens < 1:
            raise UsageError(f"The option max_tokens must be 1 or more, not {job.max_tokens}.")
        check_into(job.into, [path.partition(".")[0] for path in self._fields])

    def salted(self, options: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
        # The model is the results' revision, whether an option or the server has named it.
        kept = {name: each for name, each in options.items() if name not in ("url", "model")}
        return kept | {"schema": self._schema.text if self._schema else None}

    def reads(self) -> list[str]:
        return list(dict.fromkeys([*self._fields, *(self.job.keep or ())]))

    def made_fields(self) -> tuple[str, ...]:
        return (self.job.into,)

    def item_of(self, record: dict[str, Any]) -> dict[str, Any] | None:
        kept = self.kept(record)
        if isinstance(record, FileRecord) and FILE_TEXT in self._fields:
            if not (text := document_of(self.job, record).whole):
                return None
            record = {**record, FILE_TEXT: text}
        system, prompt = (each.filled(partial(self._value, record)) for each in self._templates)
        if self._schema:  # Some servers never show the model the schema that they are sent.
            system += f"\n\nAnswer with JSON alone, which keeps to this schema: {self._schema.text}"
        messages = [{"role": "system", "content": system.strip()}] if system else []
        try:
            encoded = msgspec.json.encode([*messages, {"role": "user", "content": prompt}])
        except UnicodeEncodeError:
            raise BadRecord("Its text holds half of a surrogate pair. Remove that.") from None
        return {"messages": encoded, "fields": kept}

    def load(self) -> None:
        from pipeline.jobs.prompt.chat import Chat

        job, endpoint = self.job, Endpoint(self.job.url)
        # A server that is away is a wrong URL only at first. Later on it is waited for.
        known = (job.model or self.pinned_revision) if self.is_replacement else ""
        settings: dict[str, Any] = {"model": (model := known or endpoint.model(job.model))}
        if self.pinned_revision not in ("", model):
            raise CannotFinish(
                f"{endpoint.name} now serves {model!r} in place of {self.pinned_revision!r}. "
                "Start again to recompute the results with it."
            )
        if job.max_tokens:
            settings["max_tokens"] = job.max_tokens
        if job.temperature not in (None, "none"):
            settings["temperature"] = job.temperature
        if self._schema:
            described = {"name": "answer", "schema": self._schema.value}
            settings["response_format"] = {"type": "json_schema", "json_schema": described}
        self._chat = Chat(endpoint, settings)

    async def row(self, model_input: Any) -> dict[str, Any]:
        assert self._chat is not None
        answer = await self._chat.answer(model_input)
        return {self.job.into: self._schema.checked(answer) if self._schema else answer}

    def take_counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        if self._chat:
            counts, self._chat.tokens = self._chat.tokens, counts
        return counts

    async def close(self) -> None:
        if self._chat:
            await self._chat.close()

    def _value(self, record: dict[str, Any], path: str) -> Any:
        if (value := field(record, path)) is MISSING:
            hint = suggestion(path, map(str, record))
            raise BadRecord(f"The record has no field {path!r}, which the prompt names. {hint}")
        return value

    @cached_property
    def _templates(self) -> tuple[PromptTemplate, PromptTemplate]:
        return PromptTemplate("system", self.job.system or ""), PromptTemplate(
            "prompt", self.job.prompt
        )

    @cached_property
    def _fields(self) -> list[str]:
        return list(dict.fromkeys(path for each in self._templates for path in each.fields))

    @cached_property
    def _schema(self) -> "Schema | None":
        if self.job.schema in (None, ""):
            return None
        from pipeline.jobs.prompt.schema import Schema, schema_text

        # A worker takes the schema that is in the fingerprint, whatever its file holds by now.
        return Schema(self.settled.schema if self.settled else schema_text(self.job.schema))


class Prompt(Job):
    # All but `url` and `model` are in every stored fingerprint.
    url: str = ""
    model: str = ""
    prompt: str = ""
    system: str = ""
    schema: str | dict[str, Any] | None = None
    into: str = "answer"
    max_tokens: int | None = None
    temperature: float | Literal["none"] | None = 0.0
    keep: list[str] | None = None

    @cached_property
    def __built_in__(self) -> BuiltInPrompt:
        return BuiltInPrompt(self)

    def preprocess(self, record: dict[str, Any]) -> Any:
        return self.__built_in__.item_of(record)

    def load_model(self, device: str) -> None:
        self.__built_in__.load()

    async def infer(self, items: list[Any]) -> list[Any]:
        """The engine calls the built-in's `row` instead, unless a subclass overrides this."""
        results: list[Any] = []
        for item in items:
            try:
                results.append({**item["fields"], **await self.__built_in__.row(item["messages"])})
            except (BadRecord, RetryLater) as error:
                if len(items) == 1:
                    raise
                results.append(error)  # The others have been paid for.
        return results
