"""Splits each document into overlapping passages, and embeds every passage."""

from pipeline.jobs.embed import Embed


class Passages(Embed):
    key = "title"
    words: int = 40
    overlap: int = 10

    def preprocess(self, record):
        words = record["text"].split()
        for start in range(0, max(1, len(words) - self.overlap), self.words - self.overlap):
            passage = " ".join(words[start : start + self.words])
            yield super().preprocess({"title": record["title"], "text": passage})
