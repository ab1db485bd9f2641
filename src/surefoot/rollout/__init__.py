"""Episodes: sampling, tools, environments and grading. Environment processes import this, so it stays light."""
