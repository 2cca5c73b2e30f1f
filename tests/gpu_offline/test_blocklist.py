"""The user's list of cuDNN engines that must not run."""

import json

import pytest

import opgraph
from runtime.gpu.cudnn.blocklist import BUILT_IN, blocklist
from runtime.gpu.cudnn.graphs import GraphSpec, Operation, TensorSpec

INT8_CONV = GraphSpec((TensorSpec("x", "i8", (1,), (1,)),), (Operation("conv_fprop", ("x", "w")),))


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPGRAPH_BLOCKLIST", str(tmp_path / "blocks.json"))
    return tmp_path / "blocks.json"


@pytest.mark.parametrize(
    ("entry", "blocks"),
    [
        ({"engine": "eng41"}, True),
        ({"engine": "eng4"}, False),
        ({"engine": "eng41_k24=35"}, True),
        ({"engine": "eng41_k24=3"}, False),
        ({"engine": "eng41", "cudnn": "9"}, True),
        ({"engine": "eng41", "cudnn": "9.19"}, True),
        ({"engine": "eng41", "cudnn": "9.19.2"}, True),
        ({"engine": "eng41", "cudnn": "9.1"}, False),
        ({"engine": "eng41", "cudnn": "9.19.0"}, False),
        ({"engine": "eng41", "op": "conv_fprop", "dtype": "i8", "reason": "it hangs"}, True),
        ({"engine": "eng41", "op": "matmul"}, False),
        ({"engine": "eng41", "dtype": "f16"}, False),
    ],
)
def test_what_an_entry_matches(entry, blocks, file):
    file.write_text(json.dumps([entry]))
    *built_in, block = blocklist()
    assert tuple(built_in) == BUILT_IN
    assert block.matches(INT8_CONV, "eng41_k24=35_k25=1", 91902) == blocks


@pytest.mark.parametrize(
    ("engine", "dtype", "ops", "blocks"),
    [
        ("eng8", "f32", ["conv_fprop", "relu"], True),
        ("eng8_k24=0", "f32", ["conv_fprop", "relu"], False),
        ("eng8", "f32", ["conv_fprop"], False),
        ("eng8", "i8", ["conv_fprop", "relu"], False),
    ],
)
def test_only_the_form_of_eng8_with_a_large_stack_is_barred(engine, dtype, ops, blocks):
    spec = GraphSpec((TensorSpec("x", dtype, (1,), (1,)),), tuple(Operation(op, ()) for op in ops))
    assert any(block.matches(spec, engine, 91900) for block in BUILT_IN) == blocks


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the blocklist"),
        (b"[", "the blocklist is not JSON"),
        (b"\xff\xfe\xfd", "the blocklist is not JSON"),
        (b'{"engine": "eng4"}', "must be a list"),
        (b'[{"engine": "eng4"}, "eng5"]', "/1.*an entry must be an object with an engine"),
        (b'[{"engine": "4"}]', "/0/engine.*engine must be a string"),
        (b'[{"engine": "eng4", "cudnn": 9.19}]', "/0/cudnn.*cudnn must be a string"),
        (b'[{"engine": "eng4", "dtyp": "i8"}]', "unknown key dtyp.*did you mean dtype"),
    ],
)
def test_a_wrong_file_is_refused(content, message, file):
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(opgraph.Error, match=rf"(?s)blocks\.json.*{message}"):
        blocklist()
