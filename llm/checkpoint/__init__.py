"""One checkpoint on disk, and the series of them in a run folder."""
