"""Tools and environments. They run in processes that can be killed, which import this package, so it stays light."""
