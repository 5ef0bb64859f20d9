"""From a prompt to text: a loaded model, sampling and the rules for stopping."""
