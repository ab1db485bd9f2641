"""Finds what is wrong with a run before it trains, for `surefoot check` and for `train`."""
