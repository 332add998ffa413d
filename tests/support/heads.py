"""Tiny models with each kind of loss, and one optimizer step on the same four rows, however they are divided."""

import os

import peft
import torch
import torch.distributed as dist
import transformers as tf

from tests.support import jobs, trainers

_SIZES = {"vocab_size": 101, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.3}
_IDS = [jobs.batch(seed, length=8)["input_ids"][0].tolist() for seed in range(4)]


def _llama(head, **options):
    return getattr(tf, f"LlamaFor{head}")(tf.LlamaConfig(**_SIZES, classifier_dropout=0.0, **options))


def _bert(head):
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return getattr(tf, f"BertFor{head}")(tf.BertConfig(**_SIZES, **dropouts))


def _t5():
    sizes = {"vocab_size": 101, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return tf.T5ForConditionalGeneration(tf.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0))


def _cpt():
    prompt = {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]}
    return peft.get_peft_model(_llama("CausalLM"), peft.CPTConfig(task_type="CAUSAL_LM", **prompt))


class OwnLoss(torch.nn.Module):
    """Like much remote code, it takes any keyword and returns a mean."""

    def __init__(self, reduction="mean"):
        super().__init__()
        self.logits, self.loss = torch.nn.Embedding(101, 101), torch.nn.CrossEntropyLoss(reduction=reduction)

    def forward(self, input_ids, labels, **kwargs):
        return {"loss": self.loss(self.logits(input_ids).transpose(1, 2), labels)}


def _mixture():
    config = tf.MixtralConfig(**_SIZES, num_key_value_heads=2, output_router_logits=True, router_aux_loss_coef=0.5)
    return tf.MixtralForCausalLM(config)


def _classes(row):
    return {"labels": row % 2}


def _tokens(row):
    """Each row has another number of labels."""
    return {"labels": [-100] * (2 * row) + _IDS[row][2 * row :]}


KINDS = {
    "classifier": (lambda: _llama("SequenceClassification"), _classes),
    "regression": (lambda: _llama("SequenceClassification", num_labels=1), lambda row: {"labels": row / 2}),
    "multi_label": (lambda: _llama("SequenceClassification"), lambda row: {"labels": [row % 2 * 1.0, 1.0]}),
    "tokens": (lambda: _llama("TokenClassification", num_labels=101), _tokens),
    "a_row_without_labels": (
        lambda: _llama("TokenClassification", num_labels=101),
        lambda row: _tokens(row) if row else {"labels": [-100] * 8},
    ),
    "question_answering": (
        lambda: _bert("QuestionAnswering"),
        lambda row: {"start_positions": row, "end_positions": 5},
    ),
    "multiple_choice": (lambda: _bert("MultipleChoice"), lambda row: {"input_ids": _IDS[:2], **_classes(row)}),
    "encoder": (lambda: _bert("SequenceClassification"), _classes),
    "masked_lm": (lambda: _bert("MaskedLM"), _tokens),
    "encoder_decoder": (_t5, _tokens),
    "own_loss": (OwnLoss, _tokens),
    "cpt": (_cpt, lambda row: {"labels": _IDS[row]}),
    # A router's loss depends on which tokens share a batch, so all rows are the same.
    "mixture": (_mixture, lambda row: {"input_ids": _IDS[0], "labels": _IDS[0]}),
    "causal_lm": (lambda: _llama("CausalLM"), _tokens),
}


SUMS = {"own_sum": (lambda: OwnLoss("sum"), _tokens)}


def summed_loss(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


def step(folder, kind, engine=None, accumulation=1, path=None, loss_function=None, compiled=False, **options):
    """The loss, the gradient's norm and then the evaluation loss. With `path`, the model is a 4-bit one from there."""
    world = dist.get_world_size()
    options |= {"per_device_train_batch_size": 4 // world // accumulation, "per_device_eval_batch_size": 4 // world}
    options |= {"gradient_accumulation_steps": accumulation, "optim": "sgd", "max_grad_norm": 1e6, "bf16": False}
    args = trainers.arguments(engine, folder, max_steps=1, **options)
    build, labels = (KINDS | SUMS)[kind]
    torch.manual_seed(0)
    if path:
        model = jobs.load(path, dtype="float32", storage="uint8", auto="AutoModelForSequenceClassification")
        model = jobs.add_lora(model, "float32", task_type="SEQ_CLS")
    else:
        model = build()
    if compiled:
        del os.environ["TORCHDYNAMO_DISABLE"]
        torch._dynamo.utils.counters.clear()
        model.compile(backend="aot_eager", fullgraph=True)
    rows = [{"input_ids": ids, **labels(row)} for row, ids in enumerate(_IDS)]
    trainer = trainers.trainer(model, args, rows)
    trainer.compute_loss_func = loss_function
    trainer.train()
    trainers.assert_engine(trainer, engine)
    assert engine or world == 1 or isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert not compiled or torch._dynamo.utils.counters["stats"]["unique_graphs"]
    logged = trainer.state.log_history[0]
    return logged["loss"], float(logged["grad_norm"]), trainer.evaluate(rows)["eval_loss"]
