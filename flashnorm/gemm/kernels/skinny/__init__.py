"""Linear layers on a few rows, whose time is that of reading the weights. One kernel serves Hopper and Blackwell."""
