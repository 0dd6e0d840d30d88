"""What a run tells its user about itself: likely mistakes, values that are not finite, and where an error arose."""
