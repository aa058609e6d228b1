"""From pixels to logits and input gradients."""
