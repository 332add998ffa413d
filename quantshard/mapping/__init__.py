"""The map between a checkpoint's tensors and a model's parameters. The load, `plan` and `merge` all use it.

key_map         one key:        checkpoint key  <->  model key
stored_weights  one parameter:  its tensors in the checkpoint, and their orientation
head_blocks     two layers:     the scales that they share
packings        one parameter:  its packed layout, or the reason why it cannot have one
completeness    a checkpoint:   the parameters that it lacks, or has in another shape
undecoded       a checkpoint:   the quantized tensors that a load would silently cast or drop
"""
