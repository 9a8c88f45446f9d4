"""The transducer loss on a GPU."""
