"""Attention for a few queries, over a cache that it may append to. One kernel serves Hopper and Blackwell."""
