"""The transducer loss (RNN-T), on logits or with its joiner fused."""
