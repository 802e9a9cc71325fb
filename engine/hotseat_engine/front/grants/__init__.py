"""Where a replica's grant comes from: an arbiter, or the engine itself when it runs alone."""
