"""`quantshard merge`: an adapter and its base become one checkpoint, a few rows at a time."""
