"""Every decision about how a graph runs on a target, as data: groups, algorithms, launches, memory and chains."""
