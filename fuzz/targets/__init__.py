"""One module for each target. `fuzz` describes what they define."""
