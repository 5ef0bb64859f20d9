"""From requests to results: batching, sampling, the rules for stopping, and saved states."""
