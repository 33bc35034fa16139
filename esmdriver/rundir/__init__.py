"""What a piece of work keeps on disk: its directory, lock, provenance, fingerprints, restarts and stores."""
