"""`etnpu.lower_llm` and `etnpu generate`, on tiny models with random weights."""

import json
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from executorch.runtime import Runtime

import etnpu
from etnpu._llm.texts import token_ids

VOCABULARY, CONTEXT = 64, 24
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
FAMILIES = {
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "gemma3_text": {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention"]},
    "phi3": {},
    "gpt2": {"num_key_value_heads": 2},
    "mixtral": {"num_local_experts": 3},
}


def tiny(family="llama", **given):
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = {
        **SIZES,
        **ids,
        "num_key_value_heads": 1,
        "initializer_range": 0.2,
        "max_position_embeddings": 32,
        **given,
    }
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **config)).eval()


def tokenizer():
    """Each byte is a token, as ExecuTorch's runner can read it."""
    alphabet = [chr(code) for code in range(ord("0"), ord("0") + VOCABULARY)]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    template = "{% for each in messages %}{{ each.content }}:{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="1", eos_token="2", chat_template=template
    )


@torch.no_grad()
def assert_follows_eager(result, model, tolerance):
    """Up to the last position, and then again from the first. Returns the loaded program and its method."""
    program = Runtime.get().load_program(result.buffer)
    method = program.load_method("forward")
    for counts in ((8, 3, 1, 8, 3, 1), (2, 1)):
        ids, start = torch.randint(VOCABULARY, (1, sum(counts))), 0
        wanted = model(ids, use_cache=False).logits[0]
        for count in counts:
            (got,) = method.execute([ids[:, start : start + count].contiguous(), torch.tensor([start])])
            start += count
            assert (got[0] - wanted[start - 1]).abs().max() < tolerance * wanted.abs().max()
    return program, method


def test_it_is_right_to_the_last_position_and_fails_beyond():
    model = tiny()
    result = etnpu.lower_llm(
        model,
        soc="SM8650",
        context=CONTEXT,
        step=8,
        quantize="16a8w",
        calibration=torch.randint(64, (2, 24)),
        estimate=False,
    )
    assert result.report.fully_delegated and len(result.report.delegates) == 1 and "perplexity" in str(result)
    _program, method = assert_follows_eager(result, model, 0.1)
    with pytest.raises(RuntimeError):
        method.execute([torch.tensor([[3, 4]]), torch.tensor([CONTEXT - 1])])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    model = tiny(family, **FAMILIES[family])
    result = etnpu.lower_llm(model, soc="SM8650", context=CONTEXT, step=8, verify=False, require_full_delegation=True)
    assert_follows_eager(result, model, 0.03)


def test_what_cannot_run_is_refused_with_the_reason():
    with pytest.raises(etnpu.InputError, match="up to 32 tokens"):
        etnpu.lower_llm(tiny(), soc="SM8650", context=33)
    with pytest.raises(etnpu.InputError, match=r"MambaForCausalLM .*keys and values"):
        etnpu.lower_llm(tiny("mamba"), soc="SM8650", context=CONTEXT)


@pytest.mark.slow
def test_from_a_folder_to_text(tmp_path):
    def run(line):
        return subprocess.run(
            [sys.executable, "-m", "etnpu", *line.split()], cwd=tmp_path, capture_output=True, text=True
        )

    (model := tiny()).save_pretrained(tmp_path / "model")
    (words := tokenizer()).save_pretrained(tmp_path / "model")
    assert run("lower model --soc SM8650 --context 24 --no-verify -o model.pte").returncode == 0
    ids = words("ABCDEFGHIJ:", return_tensors="pt").input_ids
    wanted = words.decode(model.generate(ids, max_new_tokens=3, do_sample=False)[0, ids.shape[1] :])
    done = run("generate model.pte --tokenizer model --chat --prompt ABCDEFGHIJ --max-new-tokens 3")
    assert (done.stdout, done.returncode) == (f"{wanted}\n", 0), done.stderr


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"AB:"),
        ("a.TXT", b"\xef\xbb\xbfAB:\r\n"),
        ("a.jsonl", b'\n{"text": "AB:"}\r\n'),
        ("a.jsonl", json.dumps({"messages": [{"role": "user", "content": "AB"}]}).encode()),
        ("inner/a.json", b'["AB:"]'),
    ],
)
def test_text_as_users_save_it(tmp_path, name, content):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    for source in (path, tmp_path):
        assert [each.tolist() for each in token_ids(source, tokenizer, 64, 99, "text")] == [[17, 18, 10]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [("a.txt", "AB".encode("utf-16"), "not in UTF-8"), ("a.jsonl", b'{"text": "A"}\n{"tex', "line 2")],
)
def test_text_that_cannot_be_read_says_why(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(etnpu.InputError, match=said):
        token_ids(tmp_path / name, tokenizer, 64, 99, "text")
