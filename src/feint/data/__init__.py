"""Images and labels, from whatever form they come in."""
