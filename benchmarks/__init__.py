"""Speed and memory, beside the fastest peers. `python -m benchmarks` runs the operators."""

import os
import sys

# These peers would report their use. OpenVINO does without its package for that, if it is lacking.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")
sys.modules.setdefault("openvino_telemetry", None)
