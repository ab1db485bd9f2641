"""Child processes that can be killed, for graders, tools and environments. They import this, so it stays light."""
