"""Decision-based and score-based black-box attacks."""
