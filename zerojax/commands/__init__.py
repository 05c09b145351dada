"""One module for each `zerojax COMMAND`."""
