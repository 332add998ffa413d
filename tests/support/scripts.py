"""Things that scripts do to a model that has just been loaded. Each takes the model and `w`, its head's weight."""

import copy
import io
import os
import pickle
import tempfile
import weakref

import bitsandbytes as bnb
import huggingface_hub
import numpy
import peft
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

from tests.support import jobs


def packed(model):
    return model.model.layers[0].mlp.up_proj.weight


def geometry(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device, tensor.is_contiguous()


def through_a_file(tensors):
    with tempfile.NamedTemporaryFile() as file:
        safetensors.torch.save_file(tensors, file.name)
        return dict(sorted((key, value.clone()) for key, value in safetensors.torch.load_file(file.name).items()))


def through_torch_save(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def inferring(function):
    with torch.inference_mode():
        return function().clone()


LOOKS = {
    "geometry": lambda model, w: [geometry(p) for p in model.parameters()],
    "sizes": lambda model, w: [
        (p.numel(), p.ndim, p.size(0), len(p), p.nbytes, p.itemsize) for p in model.parameters()
    ],
    "flags": lambda model, w: (w.is_cuda, w.is_meta, w.is_leaf, w.is_sparse, w.is_floating_point(), w.layout, w.grad),
    "classes": lambda model, w: (isinstance(w, nn.Parameter), isinstance(packed(model), bnb.nn.Params4bit)),
    "class_name": lambda model, w: type(packed(model)).__name__,
    "num_parameters": lambda model, w: (model.num_parameters(), model.num_parameters(exclude_embeddings=True)),
    "footprint": lambda model, w: (model.get_memory_footprint(), model.dtype, model.device),
    "state_dict": lambda model, w: {key: geometry(value) for key, value in model.state_dict().items()},
    "view_geometry": lambda model, w: [geometry(v) for v in (w.T, w[3:], w[:, 1], w.view(-1), w[None], *w.chunk(2))],
    "casts": lambda model, w: [geometry(v) for v in (w.float(), w.data.half(), w.to("meta"), w.to(w.device))],
    "likes": lambda model, w: (torch.zeros_like(w), w.new_ones(3), torch.full_like(w, 2), torch.randn_like(w)),
    "addresses": lambda model, w: len({p.data_ptr() for p in model.parameters()}),
    "identity": lambda model, w: (
        w.data.data_ptr() == w.data_ptr(),
        w.is_set_to(w.data),
        w.contiguous() is w,
        w in {w},
    ),
    "quant_state": lambda model, w: (packed(model).quant_state.shape, packed(model).quant_state.absmax.shape),
    "optimizer": lambda model, w: len(torch.optim.AdamW(jobs.trainable(model)).param_groups[0]["params"]),
    "printing_the_model": lambda model, w: str(model),
    "copying_the_model": lambda model, w: [geometry(p) for p in copy.deepcopy(model).parameters()],
}

READS = {
    "as_tensor": lambda model, w: [torch.as_tensor(x, dtype=torch.float32) for x in (w, w.data)],
    "tensor": lambda model, w: (torch.tensor(w), torch.tensor(w.data, dtype=torch.float32), w.new_tensor(w)),
    "asarray": lambda model, w: torch.asarray(w.data, copy=True),
    "list_of_scalars": lambda model, w: [torch.tensor([x.data[0, 0], x.data[-1, 0]]) for x in (w, packed(model))],
    "scalars": lambda model, w: (w[3, 4].item(), float(w.data[-1, 0]), f"{w.data[0, 1]:.3f}", bool(w[1, 1])),
    "printing_a_part": lambda model, w: str(w.data[50, :4]),
    "rows": lambda model, w: (w[0], w[-3:], w[33:35], w[::7], w[5:5], w.data[40:90, 3]),
    "rows_of_this_rank": lambda model, w: w.data[dist.get_rank() * 9 :][:3].clone(),
    "iteration": lambda model, w: [row.sum() for row in w.data[-4:]],
    "indexing": lambda model, w: (w[[1, 99]], w[torch.tensor([5])], w.data[w.data > 0.2], w.flip(0)),
    "views": lambda model, w: (w.T, w.flatten(), w.T.reshape(-1), w.diagonal(), w.expand(2, -1, -1), w.split(40)),
    "other_dtypes": lambda model, w: (w.data.view(torch.int16), w.data.view(torch.uint8)[7:9, 1:], w[2:4].double()),
    "mean_row": lambda model, w: w.data[:-3].float().mean(dim=0),
    "statistics": lambda model, w: [(p.data.max(), p.detach().float().norm()) for p in model.parameters()],
    "checks": lambda model, w: [(p.isnan().any(), torch.equal(p, p.data + 1)) for p in model.parameters()],
    "arithmetic": lambda model, w: (w @ w.T, 1 - w, w.abs().sqrt(), w.softmax(-1), torch.einsum("ij->j", w)),
    "orderings": lambda model, w: (w.data.topk(3).values, w.data.float().quantile(0.9), w.data.nonzero()),
    "linear_algebra": lambda model, w: tuple(torch.linalg.qr(w.data.float())),
    "joining": lambda model, w: (torch.cat([w, w]), nn.utils.parameters_to_vector(model.model.norm.parameters())),
    "embedding": lambda model, w: nn.functional.embedding(jobs.batch(dist.get_rank())["input_ids"], w),
    "gradient": lambda model, w: torch.autograd.grad((w[3:] ** 2).sum(), w),
    "clones": lambda model, w: [p.detach().clone() for p in model.parameters()],
    "backups": lambda model, w: [p.data.to("cpu", copy=True) for p in model.parameters()],
    "copy_into": lambda model, w: torch.empty_like(w).copy_(w.data),
    "lists": lambda model, w: w.tolist(),
    "numpy": lambda model, w: (w.detach().float().cpu().numpy(), numpy.asarray(packed(model).data.clone().cpu())),
    "hash_like_trl": lambda model, w: [v.cpu().float().numpy() for _, v in sorted(model.state_dict().items())],
    "safetensors": lambda model, w: through_a_file({"e": w, "rows": model.model.norm.weight.data[3:]}),
    "safetensors_of_all": lambda model, w: through_a_file(model.state_dict()),
    "save_model": lambda model, w: [_saved_by(save, model) for save in (safetensors.torch.save_model, _hub_save)],
    "all_gather": lambda model, w: _from_all_ranks(w.data),
    "torch_save": lambda model, w: (through_torch_save(w), dict(through_torch_save(model.state_dict()))),
    "pickle": lambda model, w: pickle.loads(pickle.dumps(packed(model))).quant_state.absmax.detach(),
    "shallow_copy": lambda model, w: (copy.copy(w), copy.copy(packed(model)), copy.copy(packed(model)).quant_type),
    "deep_copy": lambda model, w: (copy.deepcopy(w), copy.deepcopy(w.data[3:]), copy.deepcopy(packed(model))),
    "new_parameter": lambda model, w: (nn.Parameter(w), nn.Parameter(w.data[:9], requires_grad=False)),
    "dequantize": lambda model, w: bnb.functional.dequantize_4bit(packed(model).data, packed(model).quant_state),
    "quantize": lambda model, w: bnb.functional.quantize_4bit(w.data)[0],
    "inference_mode": lambda model, w: [inferring(f) for f in (w.float, w.flatten, lambda: w.T.reshape(-1)[5:])],
    "gathered": lambda model, w: _read_while_gathered(model),
}


def _hub_save(model, path):
    huggingface_hub.save_torch_model(model, os.path.dirname(path))


def _saved_by(save, model):
    with tempfile.TemporaryDirectory() as folder:
        save(model.lm_head, f"{folder}/model.safetensors")
        return safetensors.torch.load_file(f"{folder}/model.safetensors")["weight"].clone()


def _from_all_ranks(tensor):
    dist.all_gather(outputs := [torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor)
    return outputs


def _read_while_gathered(model):
    with jobs.gathered(model.parameters()):
        return {key: jobs.digest(value) for key, value in model.state_dict().items()}


EDITS = {
    "kaiming": lambda model, w: nn.init.kaiming_normal_(w),
    "xavier_by_rank": lambda model, w: [nn.init.xavier_uniform_(p) for p in jobs.trainable(model) if p.dim() > 1],
    "orthogonal": lambda model, w: nn.init.orthogonal_(model.lm_head.float().weight),
    "masked": lambda model, w: w.data.masked_fill_(w.data > 0, 0),
    "by_index": lambda model, w: w.data.index_put_((torch.tensor([3, 99], device=w.device),), w.data[0].clone()),
    "through_a_view": lambda model, w: w.data.T[1].view(-1, 1).zero_(),
    "out": lambda model, w: torch.mul(w.data, 2, out=w.data),
    "foreach": lambda model, w: torch._foreach_mul_([p.data for p in jobs.trainable(model)], 0.5),
    "broadcast": lambda model, w: dist.broadcast(w.data, 0),
    "all_reduce": lambda model, w: dist.all_reduce(w.data),
    "apply": lambda model, w: w.data[0].cpu().apply_(abs),
    "from_numpy": lambda model, w: torch.from_numpy(model.lm_head.float().weight.data.cpu().numpy())[3:].zero_(),
    "numpy_view": lambda model, w: w.data[7].view(torch.int16).cpu().numpy().fill(0),
    "dlpack": lambda model, w: torch.from_dlpack(w.data).zero_(),
    "set": lambda model, w: w.new_empty(0).set_(w.data).zero_(),
    "from_a_vector": lambda model, w: nn.utils.vector_to_parameters(w.new_ones(w.numel()), [w]),
    "load_state_dict": lambda model, w: model.lm_head.load_state_dict({"weight": torch.ones_like(w)}),
    "state_dict_aliases": lambda model, w: model.state_dict()["lm_head.weight"].zero_(),
    "cast_a_layer": lambda model, w: model.lm_head.float().half().weight,
    "move_a_layer": lambda model, w: model.lm_head.cpu().to(jobs.DEVICE).weight,
    "move_a_packed_layer": lambda model, w: model.model.layers[0].mlp.cpu().to(jobs.DEVICE).up_proj.weight,
    "freeze": lambda model, w: [p.requires_grad for p in model.requires_grad_(False).parameters()],
    "kbit": lambda model, w: [p.dtype for p in peft.prepare_model_for_kbit_training(model).parameters()],
    "resize": lambda model, w: model.resize_token_embeddings(107).weight,
    "shrink": lambda model, w: model.resize_token_embeddings(100).weight,
    "requantize": lambda model, w: bnb.nn.Params4bit(w.data.cpu(), quant_type="nf4").to(jobs.DEVICE).data,
    "rebuild": lambda model, w: type(packed(model))(packed(model).data, **vars(packed(model))).data,
    "weight_norm": lambda model, w: nn.utils.parametrizations.weight_norm(model.lm_head).weight,
    "forward": lambda model, w: (model.lm_head(w.data[:2]), jobs.loss_of(model)),
    "in_inference_mode": lambda model, w: inferring(lambda: w.to(w.dtype).reshape(-1).mul_(2)),
}


def edit(script):
    EDITS[script.__name__] = script


@edit
def set_the_last_rows(model, w):
    n = w.size(0)
    w.data[n - 3 : n] = 0.5


@edit
def upcast_what_has_one_dimension(model, w):
    for p in model.parameters():
        if p.ndim == 1:
            p.data = p.data.float()
    return [p.dtype for p in model.parameters()]


@edit
def move_into_a_new_layer(model, w):
    model.lm_head = nn.Linear(1, 1, bias=False)
    model.lm_head.weight.data = w.data
    w.data.mul_(2)
    return model.lm_head(w.data[:2])


@edit
def wrap_in_a_new_parameter(model, w):
    model.lm_head.weight = nn.Parameter(w.data)
    model.model.norm.weight = nn.Parameter(model.model.norm.weight)


@edit
def wrap_after_an_edit(model, w):
    data = w.data
    data[0] = 1
    model.lm_head.weight = nn.Parameter(data)
    data[1] = 2


@edit
def keep_some_rows(model, w):
    embeddings = model.get_input_embeddings()
    embeddings.weight.data, embeddings.num_embeddings = embeddings.weight.data[:100], 100


@edit
def transpose(model, w):
    w.data = w.data.T.contiguous()
    w.data = w.data.t_().contiguous().view(-1, 2).view(101, -1)
    norm = model.model.norm.weight
    norm.data = norm.data.view(1, 1, -1)


@edit
def augmented_assignment(model, w):
    with torch.no_grad():
        model.lm_head.weight *= 2
    return model.lm_head.weight is w


@edit
def edit_a_float_copy(model, w):
    values = w.data.float()
    values[5:50] = values[50:].mean(0)
    w.data.copy_(values)


@edit
def compare_with_a_snapshot(model, w):
    before, row = w.detach().float(), w.data[4]
    w.data.mul_(2)
    return w.data.float() - before, row


@edit
def restore_a_backup(model, w):
    backup = w.detach().to("cpu", copy=True)
    w.data.zero_()
    w.data.copy_(backup)


@edit
def keep_the_old_data(model, w):
    old = w.data
    w.data = torch.zeros_like(w)
    w.data[:90] = old[:90]


@edit
def round_through_float8(model, w):
    w.data = w.data.to(torch.float8_e4m3fn).to(torch.bfloat16)


@edit
def edit_an_alias_after_a_move(model, w):
    alias = w.data
    model.lm_head.to(jobs.DEVICE)
    alias[5:50] = 0.1


@edit
def edit_an_assigned_cast(model, w):
    w.data = alias = w.data.float()
    alias[5:50] = 0.1


@edit
def tie_by_data(model, w):
    embeddings = model.get_input_embeddings().weight
    w.data = embeddings.data
    embeddings.data.mul_(2)


@edit
def edit_a_shallow_and_a_deep_copy(model, w):
    copy.copy(w).data[0] = 1
    copy.deepcopy(w).data[1] = 1


@edit
def edit_while_gathered(model, w):
    alias = w.data
    with jobs.gathered([w]):
        w.data[5:50] = 0.1
    alias[0] = 1


@edit
def edit_an_upcast_while_gathered(model, w):
    w.data = w.data.float()
    with jobs.gathered([w]):
        w.data += 1e-4


@edit
def take_an_optimizer_step(model, w):
    w.square().sum().backward()
    torch.optim.AdamW([w]).step()
    return w.grad


@edit
def regularise_before_the_forward_pass(model, w):
    seen, reference = [], weakref.ref(w)
    w.register_hook(lambda gradient: seen.append(gradient.shape))
    penalty = w[0].sum()
    (penalty + 0 * jobs.loss_of(model)).backward()
    return w.grad.abs(), set(seen), reference() is w


@edit
def train_after_inference_mode(model, w):
    with torch.inference_mode():
        jobs.loss_of(model)
    w.requires_grad_(True)
    jobs.loss_of(model).backward()
    return w.grad


@edit
def train_under_ddp(model, w):
    model.requires_grad_(False)
    w.requires_grad_(True)
    wrapped = nn.parallel.DistributedDataParallel(model)
    jobs.loss_of(wrapped, seed=dist.get_rank()).backward()
    return w.grad
