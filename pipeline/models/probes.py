"""The inputs on which a fast path is checked: of many kinds, since rounding hurts odd ones most."""

from typing import Any

from pipeline.models.card import HubModel
from pipeline.models.tokens import TextInputs
from pipeline.models.wordpiece import TOKEN_BYTES

TEXTS = [
    "ok",
    "Invoice 2024-117",
    "how do I descale a kettle",
    "Hello! Sorry. Thank you! OK? Bye.",
    "It is a film, I suppose, and it ends.",
    "Not bad, though hardly good. Would I go again?",
    "the parcel that you sent on monday came to the",
    "WHY was I charged twice?! Please help :(",
    "Lovely colour, but the lid sticks and it's loud.",
    "Größe und Preis: ça dépend, señor.",
    "東京は晴れ。Привет, мир!",
    "def mean(xs): return sum(xs) / len(xs)",
    "See https://example.org/a?b=1 or call 555-0134.",
    "Shares fell 3.5% after the bank raised its rates for the second time this year.",
    "Patients who took the drug daily had fewer symptoms than those given a placebo.",
    "If the argument is omitted, the method returns a copy of the list; otherwise it raises.",
    "She had never seen the sea. When the train came round the last hill and the whole grey width "
    "of it lay below them, she forgot the cold, her brother's sulking and the letter in her "
    "pocket, and pressed her face to the glass until the guard called out the station's name.",
]


def probes_for(model: HubModel) -> list[Any]:
    """The probes as the network's inputs. The last text is longer than any attention window."""
    if model.takes_images:
        from pipeline.models.framing import image_inputs
        from pipeline.models.probe_images import probe_images

        return list(map(image_inputs(model), probe_images()))
    inputs, wanted = TextInputs(model), model.card.long_probe_tokens
    *probes, long = inputs.of([*TEXTS, long_text(wanted)])
    if model.card.takes_tokens and len(long) > wanted * TOKEN_BYTES:
        long = long[: (wanted - 1) * TOKEN_BYTES] + long[-TOKEN_BYTES:]
    return [*probes, long]


def long_text(words: int) -> str:
    every_word = " ".join(TEXTS).split()
    return " ".join(every_word[at % len(every_word)] for at in range(words))
