"""The build logic that llamaloom's distributions share. Nothing here is installed."""
