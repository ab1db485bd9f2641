"""Opens a stored run, compares it with the job that is to go on from it, and migrates it."""
