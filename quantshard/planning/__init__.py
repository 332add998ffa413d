"""`quantshard plan`: memory for loading and holding a model, from its config alone."""
