"""Run a model that fluid's `save_inference_model` wrote."""
