"""What `quantshard merge` and `plan` read: only their own folders, at the right revision, and within limits."""

import hashlib
import json
import os
import shlex
from pathlib import Path

import huggingface_hub as hub
import pytest
import torch

from quantshard.cli import main
from tests.support.checkpoints import checkpoint
from tests.support.merging import copy_of, edit_json, edit_tensors, lora, merged, refusal, tensors_in, trained
from tests.support.ranks import scratch

pytestmark = pytest.mark.filterwarnings("ignore")

INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def saved_adapter():
    return trained(checkpoint(), lora())


@pytest.fixture
def adapter(saved_adapter):
    return copy_of(saved_adapter)


@pytest.fixture
def base():
    return copy_of(checkpoint())


@pytest.fixture
def publish(monkeypatch):
    """Puts a folder into an offline hub cache as `us/model`, laid out as a download is. Returns its snapshot."""
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", cache := scratch())
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    reset_sessions = getattr(hub.utils, "reset_sessions", lambda: None)  # Before 1.0, a session remembers the mode.
    reset_sessions()

    def put(folder, branch="main"):
        repository, commit = Path(cache, "models--us--model"), hashlib.sha1(branch.encode()).hexdigest()
        for name in ("refs", "blobs", f"snapshots/{commit}", "../blobs/00"):
            (repository / name).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(commit)
        for path in Path(folder).iterdir():
            blob = repository / "blobs" / (digest := hashlib.sha256(path.read_bytes()).hexdigest())
            if path.suffix == ".safetensors" and not blob.exists():  # Large files are shared among repositories.
                blob.symlink_to(f"../../blobs/00/{digest}")
            blob.write_bytes(path.read_bytes())
            (repository / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{digest}")
        return repository / "snapshots" / commit

    yield put
    reset_sessions()


def plan(model, *options):
    main(["plan", str(model), "--gpus", "2", "--seq-len", "8", "--json", *options])


def refusals(base, adapter, *options):
    """The messages of both commands."""
    with pytest.raises(SystemExit) as exit_info:
        plan(base, *options)
    assert "\n" not in exit_info.value.code
    return exit_info.value.code, refusal(base, adapter, options=options)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("how", ["relative", "absolute", "transformers_weights"])
def test_weights_outside_the_base_are_refused(publish, base, adapter, how, by_name):
    outside = (base / "model.safetensors").rename(base.parent / "x.safetensors")
    name = "../x.safetensors" if how == "relative" else str(outside)
    if how == "transformers_weights":
        edit_json(base / "config.json", transformers_weights=name)
    else:
        (base / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": name}}))
    os.link(outside, publish(base).parent / outside.name)
    assert "outside its folder" in refusal("us/model" if by_name else base, adapter)


@pytest.mark.parametrize(
    "name", ["model.safetensors", "LICENSE", "tokenizer.json", "additional_chat_templates", "adapter_config.json"]
)
def test_a_link_that_leads_out_is_refused(base, adapter, name):
    folder = adapter if name.startswith("adapter") else base.rename(base := base.with_name("my $(base)"))
    link, outside = folder / name, Path(scratch(), name)
    if link.exists():
        link.rename(outside)
    elif name.endswith("templates"):
        outside.mkdir()
        (outside / "secret.jinja").touch()
    else:
        outside.write_text("{}")
    link.symlink_to(outside)
    message = refusal(base, adapter)
    assert "links to a file outside" in message
    assert shlex.split(message.rpartition(": ")[2]) == ["cp", "-rL", str(folder), "COPY"]


def test_links_within_a_folder_or_a_hub_cache_are_followed(publish, base, adapter):
    expected, snapshot = tensors_in(merged(base, adapter))["lm_head.weight"], publish(base)
    (base / "model.safetensors").symlink_to((base / "model.safetensors").rename(base / "weights"))
    (link := Path(scratch(), "link")).symlink_to(snapshot)
    for name in (base, "us/model", snapshot, link):
        assert tensors_in(merged(name, adapter))["lm_head.weight"].equal(expected)
    (snapshot / "config.json").unlink()
    (snapshot / "config.json").symlink_to(base / "config.json")
    assert all("links to a file outside" in each for each in refusals(snapshot, adapter))


@pytest.mark.parametrize("how", ["path", "import", "link", "repository"])
def test_code_outside_the_base_is_not_run(base, adapter, how):
    (outside := Path(scratch(), "code.py")).write_text(f"open({str(mark := outside.with_name('ran'))!r}, 'w')")
    module = {"path": outside.with_suffix(""), "repository": f"{outside.parent}--code"}.get(how, "own")
    edit_json(base / "config.json", auto_map={"AutoConfig": f"{module}.Config"})
    if how == "link":
        (base / "own.py").symlink_to(outside)
    else:
        (base / "own.py").write_text(f'"""\nfrom .{outside.with_suffix("")} import Config\n"""')
    message = "another repository" if how == "repository" else "outside its folder"
    assert all(message in each for each in refusals(base, adapter, "--trust-remote-code"))
    assert not mark.exists()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"configuration_files": ["config.4.0.0.json"]}, "read other files"),
        ({"attn_implementation": "../kernel"}, "read other files"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers; the limit is 1,000"),
        ({"vision_config": {"depths": [2, 10**6]}}, "depths; the limit is 1,000"),
        ({"num_local_experts": 10**6}, "the limit is 65,536"),
        ({"num_labels": 10**9}, "the limit is 1,048,576"),
        ({"vocab_size": 10**30}, "the limit is 4,294,967,296"),
        ({"quantization_config": {"bits": 8, "group_size": 64}}, "a format that its config does not name"),
        ({"quantization_config": {"quant_method": "quark"}}, "is in quark"),
        ({"quantization_config": {"quant_method": "modelopt"}}, "ModelOpt without a quant_algo"),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp6"}, "expert_dtype='fp6'"),
        ({"quantization_config": "awq"}, "not a JSON object"),
    ],
)
def test_a_config_that_both_commands_refuse(base, adapter, fields, message):
    edit_json(base / "config.json", **fields)
    assert all(message in each for each in refusals(base, adapter))


def test_modelopts_file_is_read_from_a_folder_and_from_the_hub(publish, base, adapter):
    codes = {"codes": torch.zeros(2, 2, dtype=torch.uint8)}
    edit_tensors(base, lambda tensors: tensors | codes, "model.safetensors")
    (base / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    publish(base)
    assert all("ModelOpt's W4A8_AWQ" in each for name in (base, "us/model") for each in refusals(name, adapter))


def test_revisions(publish, base, adapter, capsys):
    def norm(*options):
        return tensors_in(merged("us/model", adapter, *options))["model.norm.weight"]

    on_main, on_branch = (tensors_in(checkpoint(kind))["model.norm.weight"] for kind in ("llama", "tall"))
    main_snapshot, commit = publish(base), publish(checkpoint("tall"), "tall").name
    edit_json(config := adapter / "adapter_config.json", layers_to_transform=[0, 1])
    assert norm().equal(on_main)
    assert norm("--revision", "tall").equal(on_branch)
    sizes = []
    for options in ([], ["--revision", "tall"]):
        capsys.readouterr()
        plan("us/model", *options)
        sizes.append(json.loads(capsys.readouterr().out)["parameters"])
    assert sizes[0] < sizes[1]
    assert all("needs a hub name" in each for each in refusals(base, adapter, "--revision", "tall"))

    edit_json(config, base_model_name_or_path="us/model", revision="tall")
    assert norm().equal(on_branch)
    assert norm("--revision", commit).equal(on_branch)
    assert "trained on revision tall, not main" in refusal("us/model", adapter, options=["--revision", "main"])
    edit_json(config, revision=commit)
    assert f"trained on commit {commit}" in refusal(main_snapshot, adapter)
    edit_json(config, revision="../../elsewhere")
    assert "is not a branch, tag or commit" in refusal("us/model", adapter)
    edit_json(config, base_model_name_or_path="them/original", revision="tall")
    assert "Say which revision of us/model" in refusal("us/model", adapter)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        (None, "the limit is 100,000,000"),
        ({"a": ([4], [-4, 0])}, "impossible shape or offset"),
        ({"a": ([0, 10**30], [0, 0])}, "impossible shape or offset"),
        ({"a": ([4], [0, 4]), "b": ([4], [0, 4])}, "tensors overlap"),
    ],
)
def test_a_header_that_claims_too_much(base, adapter, entries, message):
    fields = {key: {"dtype": "U8", "shape": each[0], "data_offsets": each[1]} for key, each in (entries or {}).items()}
    header = json.dumps(fields).encode()
    size = len(header) if entries else 2**30
    (base / "model.safetensors").write_bytes(size.to_bytes(8, "little") + header)
    os.truncate(base / "model.safetensors", 8 + size + 4)
    assert message in refusal(base, adapter)


def test_other_input_past_the_limits(base, adapter, capsys):
    with pytest.raises(SystemExit, match="2"):
        merged(base, adapter, "--shard-size", "1e300")
    assert "up to 65,536" in capsys.readouterr().err
    (base / "model.safetensors").unlink()
    for text, message in [('{"weight_map": [1]}', "has no weight_map"), ("[" * 10**5, "is not JSON")]:
        (base / INDEX).write_text(text)
        assert message in refusal(base, adapter)
    os.truncate(base / INDEX, 2**30)
    assert "limit of 256 MiB" in refusal(base, adapter)
