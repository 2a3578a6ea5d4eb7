"""Every check of the arguments, once: arrays and frames, labels, weights and options."""
