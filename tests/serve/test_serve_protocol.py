"""One real server with several models, called by Triton's client and in plain HTTP."""

import base64
import gzip
import io
import json
import math
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from commands import call
from judge import assert_same_bytes
from PIL import Image
from servers import PATIENCE, serving, tensor, write_graph
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import opgraph
import runtime
from opgraph import resources
from opgraph.inputs import worker
from runtime.device import gpu_fault

EXTREMES = {
    "BOOL": ("bool", np.array([True, False])),
    "UINT8": ("u8", np.array([0, 255], np.uint8)),
    "INT8": ("i8", np.array([-128, 127], np.int8)),
    "INT32": ("i32", np.array([-(2**31), 2**31 - 1], np.int32)),
    "INT64": ("i64", np.array([-(2**63), 2**63 - 1], np.int64)),
    "FP16": ("f16", np.array([-0.0, 65504], np.float16)),
    "FP32": ("f32", np.array([1e-30, -np.inf], np.float32)),
}
MLP = resources.path("graphs/mlp.json")


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def server(request, tmp_path_factory):
    if request.param == "cuda" and (fault := gpu_fault()):
        pytest.skip(fault)
    folder = tmp_path_factory.mktemp("models")

    def reversing(name, **dtypes):
        inputs = [f"input {port}: {dtype.replace('[]', '[N, 2]')}" for port, dtype in dtypes.items()]
        outputs = [f"output {p}_out = slice({p}, [1], [-3], axes=[1], step=[-1])" for p in dtypes]
        return write_graph(folder, name, "N=1", *inputs, *outputs)

    every = reversing("every", **{datatype: f"{dtype}[]" for datatype, (dtype, _) in EXTREMES.items()})
    narrow = reversing("narrow", brain="bf16[]", eighth="f8[](scale=1)")
    lines = "input ids: i64[N, T]", "param rows: i32[3] = [10, 20, 30]", "output y = gather(rows, ids)"
    call(f"compile {write_graph(folder, 'lookup', 'N=1, T=3', *lines)} --device cpu -o {folder}/stored.ogp")
    lines = "input x: f32[N, 1]", "output y = sub(x, mean(x, axes=[0]))"
    call(f"export {write_graph(folder, 'centring', 'N=1', *lines)} -o {folder}/centred.onnx")
    lines = "input image: u8[N, 3, H, 4](layout=nhwc, fit=letterbox)", "output y = max(image, axes=[1, 3])"
    models = [MLP, every, narrow, folder / "stored.ogp", folder / "centred.onnx"]
    models.append(write_graph(folder, "brightest", "N=1, H=8", *lines))
    models.append(
        write_graph(folder, "floats", "N=1", "input image: f32[N, 3, 2, 2]", "output y = relu(image)")
    )
    sizes = "--dim", "N=1..8", "--dim", "T=1..5", "--dim", "H=4"
    with serving(*models, *sizes, "--device", request.param) as served:
        yield served.until_ready()


def connect(server):
    return triton.InferenceServerClient(server.address, connection_timeout=PATIENCE, network_timeout=PATIENCE)


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def given(name, array, binary=True):
    value = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return value.set_data_from_numpy(array, binary)


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("mlp") and client.is_model_ready("mlp", "1")
    assert not client.is_model_ready("mlp", "2") and not client.is_model_ready("absent")
    assert client.get_server_metadata()["version"] == opgraph.__version__
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    states = {each["name"]: each["state"] for each in client.get_model_repository_index()}
    assert states == dict.fromkeys(
        ["mlp", "every", "narrow", "lookup", "centred", "brightest", "floats"], "READY"
    )
    assert client.get_model_metadata("brightest", "1") == {
        "name": "brightest",
        "versions": ["1"],
        "platform": "opgraph",
        "inputs": [{"name": "image", "datatype": "UINT8", "shape": [-1, 4, 4, 3]}],
        "outputs": [{"name": "y", "datatype": "UINT8", "shape": [-1, 1, 4, 1]}],
    }
    with pytest.raises(InferenceServerException, match=r"\[404\](.|\n)*did you mean mlp"):
        client.get_model_metadata("MLP")


def test_the_config_has_a_batch_size_only_where_requests_are_joined(client, server):
    joined, alone = client.get_model_config("lookup"), client.get_model_config("centred", "1")
    assert (joined["max_batch_size"], alone["max_batch_size"]) == (8, 0)
    assert joined["input"] == [{"name": "ids", "data_type": "TYPE_INT64", "dims": [-1]}]
    assert alone["input"][0]["dims"] == [-1, 1]
    assert server.lines[3].startswith("lookup(N=1..8, T=1..5) on ") and server.lines[3].endswith("along N")
    assert server.lines[4].endswith("runs each request alone")


@pytest.mark.parametrize("binary_inputs", [(), EXTREMES, ["INT8", "INT64", "FP32"]], ids=len)
@pytest.mark.parametrize("binary_outputs", [(), EXTREMES, ["BOOL", "FP16"]], ids=len)
def test_every_datatype_goes_in_and_out(binary_inputs, binary_outputs, client):
    inputs = [given(name, array[None], name in binary_inputs) for name, (_, array) in EXTREMES.items()]
    outputs = [triton.InferRequestedOutput(f"{name}_out", name in binary_outputs) for name in EXTREMES]
    result = client.infer("every", inputs[::-1], outputs=outputs)
    for name, (_, array) in EXTREMES.items():
        assert ("data" not in result.get_output(f"{name}_out")) == (name in binary_outputs)
        assert_same_bytes(result.as_numpy(f"{name}_out"), array[None, ::-1], name)


def test_bf16_goes_as_numbers_or_bytes_and_f8_as_its_bits(server):
    eighth = tensor("eighth", "UINT8", [[0x38, 0xC0]])
    _, plain = server.infer("narrow", {"inputs": [tensor("brain", "BF16", [[1.001, math.nan]]), eighth]})
    assert [output["data"] for output in plain["outputs"]] == [["NaN", 1.0], [0xC0, 0x38]]
    brain = tensor("brain", "BF16", None, shape=[1, 2], parameters={"binary_data_size": 4})
    text = json.dumps({"inputs": [brain, eighth]}).encode()
    body = text + np.array([3, -0.5], ml_dtypes.bfloat16).tobytes()
    _, mixed = server.infer("narrow", body, {"Inference-Header-Content-Length": len(text)})
    assert mixed["outputs"][0] == {
        "name": "brain_out",
        "datatype": "BF16",
        "shape": [1, 2],
        "data": [-0.5, 3],
    }


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_an_id_a_version_and_chosen_outputs(compression, client):
    result = client.infer(
        "mlp",
        [given("points", np.array([[0, 0]], np.float32))],
        model_version="1",
        outputs=[triton.InferRequestedOutput("logits")],
        request_id='né "7"',
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    assert (result.get_response()["id"], result.as_numpy("chances")) == ('né "7"', None)
    assert result.as_numpy("logits").tolist() == [[4, -4]]


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": [tensor("ids", "INT64", [[0, 1], [2, -1]])]},
        {"inputs": [tensor("ids", "INT64", [0, 1.0, 2, -1], shape=[2, 2], parameters=None)], "outputs": []},
        b'\xef\xbb\xbf{"id": null, "inputs": [{"name": "ids", "datatype": "INT64", "shape": [2, 2],\r\n'
        b'"data": [0, 1, 2, 2]}], "parameters": {"priority": 1}}' + b" " * 40_000,
    ],
    ids=["nested", "flat", "long"],
)
def test_json_as_clients_write_it(body, server):
    output = {"name": "y", "datatype": "INT32", "shape": [2, 2], "data": [10, 20, 30, 30]}
    expected = {"model_name": "lookup", "model_version": "1", "outputs": [output]}
    assert server.infer("lookup", body) == (200, expected)


def test_each_of_many_clients_gets_the_answer_to_its_own_request(server):
    engine = runtime.Engine(MLP, "cpu")

    def work(seed):
        random = np.random.default_rng(seed)
        with connect(server) as client:
            for _ in range(10):
                points = random.normal(size=(random.integers(1, 4), 2)).astype(np.float32)
                chances = client.infer("mlp", [given("points", points)]).as_numpy("chances")
                assert_same_bytes(chances, engine({"points": points})["chances"], "chances")
                centred = client.infer("centred", [given("x", np.float32([[seed], [seed + 2]]))])
                assert centred.as_numpy("y").tolist() == [[-1], [1]]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def png(width, height, grey):
    Image.new("RGB", (width, height), (grey,) * 3).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_photos_are_decoded_and_fitted_as_the_graph_says(client, server):
    files = [png(8, 8, 200), png(16, 8, 250)]
    rows = client.infer("brightest", [given("image", np.array(files, object))]).as_numpy("y").reshape(2, 4)
    assert rows[0].tolist() == [200] * 4
    assert (rows[1] == 250).tolist() == [False, True, True, False]
    in_json = tensor("image", "BYTES", [[base64.encodebytes(file).decode()] for file in files])
    assert server.infer("brightest", {"inputs": [in_json]})[1]["outputs"][0]["data"] == rows.ravel().tolist()
    with pytest.raises(InferenceServerException, match=r"\[400\] input image, photo 1: .*not a photo"):
        client.infer("brightest", [given("image", np.array([files[0], b"text"], object))])


def test_photos_that_come_at_once_reach_their_own_clients(server):
    def ask(grey):
        file = png(8, 8, grey) if grey % 5 else b"text"
        status, found = server.infer("brightest", photo([base64.b64encode(file).decode()] * 3, (3,))[1])
        return found["outputs"][0]["data"] if status == 200 else status

    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(ask, range(48))) == [[grey] * 12 if grey % 5 else 400 for grey in range(48)]


@pytest.mark.skipif(not worker.IS_AVAILABLE, reason="photos are decoded in threads")
def test_a_decoder_that_is_killed_is_replaced(client, server):
    request = [given("image", np.array([png(8, 8, 200)], object))]
    client.infer("brightest", request)
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    children = [int(child) for task in tasks for child in (task / "children").read_text().split()]
    decoders = [c for c in children if worker.__name__ in Path(f"/proc/{c}/cmdline").read_text()]
    assert decoders
    for decoder in decoders:
        os.kill(decoder, signal.SIGKILL)
    assert client.infer("brightest", request).as_numpy("y").ravel().tolist() == [200] * 4


@pytest.mark.usefixtures("in_a_new_folder")
def test_the_manuals_clients_run(server):
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.S)).replace("127.0.0.1:8000", server.address)
    Path("cat.jpg").write_bytes(png(4, 4, 9))
    exec(code.replace('"resnet50"', '"brightest"').replace('"logits"', '"y"'), names := {})
    names["client"].close()
    assert names["logits"].ravel().tolist() == [9] * 4
    path, body = re.search(r"curl [\d.:]+(\S+).*?-d '(.*?)'", page, re.S).groups()
    assert server.call("POST", path, body)[0] == 200


def points(data=((1, 2),), **changes):
    return "mlp", {"inputs": [tensor("points", "FP32", data) | changes]}


def every(datatype, values):
    data = {name: array.tolist() for name, (_, array) in EXTREMES.items()} | {datatype: values}
    return "every", {"inputs": [tensor(name, name, [row]) for name, row in data.items()]}


def binary(request, data, size=None):
    model, document = request
    document["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": size or len(data)}}
    text = json.dumps(document).encode()
    return model, text + data, {"Inference-Header-Content-Length": len(text)}


def photo(data, shape=(1,)):
    return "brightest", {"inputs": [tensor("image", "BYTES", data, shape=shape)]}


GOOD = points()[1]
BAD = {
    "the body is not JSON: Expecting": ("mlp", '{"inputs": ['),
    "the body is not JSON: 'utf-8'": ("mlp", b"\xff\xfe{}"),
    "nested too deeply": ("mlp", "[" * 200_000),
    "must be a JSON object, not an array": ("mlp", "[]"),
    "the request has no inputs": ("mlp", {"instances": []}),
    "each input must be an object, not 3": ("mlp", {"inputs": [3]}),
    "id must be a string, not 7": ("mlp", GOOD | {"id": 7}),
    "input points is given twice": ("mlp", {"inputs": GOOD["inputs"] * 2}),
    "mlp has no input point\nhint: did you mean points?": points(name="point"),
    "mlp has no output logit": ("mlp", GOOD | {"outputs": [{"name": "logit"}]}),
    "classification is not": (
        "mlp",
        GOOD | {"outputs": [{"name": "y", "parameters": {"classification": 1}}]},
    ),
    'input points is "FP64" but must be FP32': points(datatype="FP64"),
    "input points has no datatype": points(datatype=None),
    "has shape [2] but must be [N, 2]": points([1, 2]),
    "shape must be at most 64 whole numbers": points(shape=[-1, 2]),
    "N is 9, but mlp is served for N=1..8": points([[1, 2]] * 9),
    "N is 0, but": points([], shape=[0, 2]),
    "N is 1000000000000000, but": points(shape=[10**15, 2]),
    "T is 6, but lookup is served for T=1..5": ("lookup", {"inputs": [tensor("ids", "INT64", [[0] * 6])]}),
    "input ids holds 3 at [0, 1], but": ("lookup", {"inputs": [tensor("ids", "INT64", [[0, 3]])]}),
    "data has 3 values, but the shape [1, 2] takes 2": points([1, 2, 3], shape=[1, 2]),
    "nested as [2, 3], but the shape is [3, 2]": points([[1, 2, 3]] * 2, shape=[3, 2]),
    "nested arrays differ": ("mlp", {"inputs": [GOOD["inputs"][0] | {"data": [[1], 2]}]}),
    "must have either data or": points(None, shape=[1, 2]),
    'value 1 is "2", but FP32 holds numbers': points([[1, "2"]]),
    "value 0 is null": points([[None, 1]]),
    "value 0 is 1e+39, but FP32 holds no number so large": points([[1e39, 1]]),
    "too large for FP32": points([[10**400, 1]]),
    "value 1 is 70000, but FP16": every("FP16", [0, 70000]),
    "value 0 is 256, but UINT8 holds whole numbers from 0 to 255": every("UINT8", [256, 0]),
    "value 1 is NaN, but INT32": every("INT32", [0, math.nan]),
    "value 0 is 1.5, but INT8": every("INT8", [1.5, 0]),
    "value 0 is true, but INT8": every("INT8", [True, 0]),
    "value 0 is 9223372036854775808, but INT64": every("INT64", [2**63, 0]),
    "value 0 is 2, but BOOL holds true or false": every("BOOL", [2, 0]),
    "it holds the byte 2": binary(every("BOOL", [0, 0]), b"\1\2"),
    "binary_data_size is 7, but FP32 [1, 2] takes 8": binary(points(), bytes(7)),
    "binary_data_size is 8, but the body has 7 bytes left": binary(points(), bytes(7), 8),
    "9 bytes of binary data, but the inputs take 8": binary(points(), bytes(9), 8),
    "binary data needs the header": binary(points(), bytes(8))[:2],
    "is 999, but the body has": (*points(), {"Inference-Header-Content-Length": 999}),
    'must be a number of bytes, not "-1"': (*points(), {"Inference-Header-Content-Length": -1}),
    "the body is not in gzip": (*points(), {"Content-Encoding": "gzip"}),
    "ends before its gzip data": ("mlp", gzip.compress(b"{}")[:-4], {"Content-Encoding": "gzip"}),
    "have the client use HTTP/1.1": (
        "mlp",
        None,
        {"Connection": "Upgrade", "Upgrade": "h2c", "Content-Length": 99},
    ),
    "--mean and --std": ("floats", photo([""])[1]),
    "must be strings in base64": photo(["?"]),
    "N encoded photos have [N] or [N, 1]": photo([""], (1, 4, 4, 3)),
    "ends inside element 0": binary(photo(None), b"\xff\xff\xff\xff."),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_is_told_its_cause(cause, server):
    status, document = server.infer(*BAD[cause])
    assert status == 400 and cause in document["error"]


def test_a_damaged_request_is_never_the_servers_fault(server):
    random, (model, body, headers) = np.random.default_rng(0), binary(every("BOOL", [0, 0]), b"\1\0")
    statuses = set()
    for _ in range(200):
        damaged = bytearray(body)
        damaged[random.integers(len(body))] = random.choice(list(b'019-.e",:[]{} \xff'))
        statuses.add(server.infer(model, bytes(damaged), headers)[0])
    assert statuses == {200, 400}


def test_other_errors_are_json_too_and_add_no_label(server):
    assert server.infer(*points(), {"Content-Encoding": "br"})[0] == 415
    assert server.call("GET", "/v2/models/mlp/infer")[0] == 405
    assert server.call("GET", "/v1") == (404, {"error": 'there is no endpoint GET "/v1"'})
    before = server.metric("opgraph_requests_total", model="", code="404")
    assert server.infer("unheard", GOOD)[0] == 404
    assert server.metric("opgraph_requests_total", model="", code="404") == before + 1
    assert "unheard" not in server.call("GET", "/metrics")[1]
