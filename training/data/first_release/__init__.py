"""How the first release read and split data, for its runs and models. See `DataRules`."""
