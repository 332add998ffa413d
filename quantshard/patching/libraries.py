"""The libraries that have patches. Each has a package named `<library>_ext`."""

TRAINERS = ("trl", "llamafactory")
"""Their modules are slow to import, and may import vLLM. So each is hooked only once the program imports it."""

LIBRARIES = ("bitsandbytes", "deepspeed", "torch", "accelerate", "transformers", "peft", *TRAINERS)
"""When two patches wrap the same function, the later library's wrapper is the outer one."""

WATCHED = tuple(library for library in LIBRARIES if library != "torch")
"""Under `quantshard run`, importing one of these starts the patching. A program that uses only torch is left alone."""
