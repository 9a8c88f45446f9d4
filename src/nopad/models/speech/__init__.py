"""From audio to text, with wav2vec 2.0 and HuBERT."""
