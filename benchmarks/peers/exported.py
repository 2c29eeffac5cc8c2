"""MiniLM as ONNX Runtime and OpenVINO take it. Their users convert once, so that is not timed.

Arguments: PEER FOLDER
"""

import os
import sys

from benchmarks.isolation import ISOLATED_VARIABLE

ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"  # The same weights, exported in float32.


def download():
    from huggingface_hub import hf_hub_download

    return hf_hub_download(ONNX_MODEL, "onnx/model.onnx")


def silence_telemetry():
    """Both runtimes report their use to their makers, unless this comes before their import."""
    if ISOLATED_VARIABLE not in os.environ:
        sys.exit("This peer runs only in the benchmark's network namespace.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stub of its own.


def convert(peer, folder):
    silence_telemetry()
    if peer.startswith("openvino"):
        import openvino

        model = openvino.Core().read_model(download())
        openvino.save_model(model, f"{folder}/model.xml", compress_to_fp16=False)
    else:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(download(), "bert", opt_level=0).save_model_to_file(f"{folder}/fused.onnx")


if __name__ == "__main__":
    convert(*sys.argv[1:])
