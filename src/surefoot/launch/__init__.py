"""Places a job's workers, and restarts them. No tensor passes through here."""
