"""What `zerojax train` and `zerojax bench` are made of. Both are ordinary users of `wrap`."""
