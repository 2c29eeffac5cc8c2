"""Runs a Hugging Face model on texts or images.

The libraries own what a model computes, and this package owns how quickly. The *reference* is the
model as sentence-transformers or transformers loads it. Every quicker way is compared with the
reference on the *probes* before it is used, and a model that fails the comparison runs as the
reference.

    hub        finds the model's files
    card       what the reference says about the model: its tokenizer, prompts, labels and so on
    cache      keeps the card, the export and the verdicts, so that later runs import no torch
    preparing  builds what the cache lacks, in a child process
    loading    gives a network for a device and a precision, whose rows are always finite
    cpu/       OpenVINO, on an export of the reference
    gpu/       the choice of precision, and CUDA graphs for BERT and its relatives
    library    the reference itself, on batches with little padding
"""
