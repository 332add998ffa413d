"""Trainer jobs on a rank, under any engine."""

import os
import shutil

import transformers as tf

from tests.support import fsdp, jobs, zero3

ROWS = [{key: value[0].tolist() for key, value in jobs.batch().items()}] * 16


def arguments(engine, folder, cls=tf.TrainingArguments, zero=None, fsdp_config=None, **options):
    """Every row is the same, so the world size does not change the gradients."""
    options = {
        "per_device_train_batch_size": 1,
        "per_device_eval_batch_size": 1,
        "max_steps": 3,
        "learning_rate": 0.01,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "optim": "adamw_torch",
        "bf16": True,
        "use_cpu": jobs.DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
        **options,
    }
    if engine == "zero3":
        config = zero3.config("bfloat16" if options["bf16"] else "float32", "auto", **(zero or {}))
        config["train_micro_batch_size_per_gpu"] = options["per_device_train_batch_size"]
        options["deepspeed"] = {**config, "gradient_clipping": "auto"}
    elif engine:
        version = int(engine[-1])
        fsdp.configure(version, efficient=False)
        # FSDP1's sync_module_states, which the flag turns on, needs a GPU.
        flag = version == 2 or jobs.DEVICE == "cuda"
        options |= {"fsdp": True, "fsdp_config": {"version": version, "cpu_ram_efficient_loading": flag}}
        if version == 1:
            options["fsdp_config"] |= {"sync_module_states": flag, "use_orig_params": False}
        options["fsdp_config"] |= fsdp_config or {}
        if jobs.DEVICE == "cpu":
            options["accelerator_config"] = {"use_configured_state": True}
    args = cls(folder, **options)
    if engine == "fsdp1":
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "true"  # The load is sharded on the CPU too.
    return args


class TrainerWithoutEmptyGroups(tf.Trainer):
    """The DeepSpeed releases of these sets drop an empty group behind the scheduler's back."""

    def create_optimizer(self):
        optimizer = super().create_optimizer()
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        return optimizer


def trainer(model, args, rows=ROWS):
    cls = TrainerWithoutEmptyGroups if tf.__version__.startswith("4.") else tf.Trainer
    return cls(model, args, train_dataset=rows, eval_dataset=rows[:2])


def assert_engine(trainer, engine):
    if engine == "zero3":
        assert all(hasattr(parameter, "ds_id") for parameter in trainer.model.parameters())
    elif engine:
        assert fsdp.is_sharded(trainer.model)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_tokenizer(path, folder):
    """A copy of a checkpoint, to which a chat tokenizer is added."""
    chat = tokenizer()
    chat.chat_template = "{% for message in messages %}{{ message['content'] }} {% endfor %}"
    chat.save_pretrained(shutil.copytree(path, folder))
    return folder


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(101)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2", unk_token="1")
