"""The patched libraries."""

LIBRARIES = ("bitsandbytes", "deepspeed", "accelerate", "transformers", "peft")
"""Where two patches wrap one function, the wrapper of the later library is the outer."""
