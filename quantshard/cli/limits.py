"""The largest sizes that `plan` and `merge` accept. All are above any real model's, and the manual lists them."""

GPUS = 2**20
GIBIBYTES = 2**16
SEQ_LEN = 2**24
BATCH_SIZE = 2**16
LORA_RANK = 2**16

FILE_BYTES = 2**28
"""The size of a file that is read into memory: a config, an index or a tokenizer."""
LAYERS = 1_000
EXPERTS_OR_HEADS = 2**16
LABELS = 2**20
DIMENSION = 2**32
"""Any other size or count in a config."""
MODULES = 500_000
"""The number of modules in a model. This catches sizes that a config has under unknown names."""
OPERATIONS = 3_000_000
"""The number of torch operations in the few layers that `plan` runs. Some models loop over their tokens."""
