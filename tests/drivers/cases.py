"""Small models at awkward shapes that, between them, use every portable kernel template."""

import numpy as np

from tests.harness import Model, floats

CASES = {}
# The families of other profiles: a GPU that is offered each, the features it needs, a case and a precision.
BY_PROFILE = {
    "matmul_direct": ("mali-g610", [], "layers_in_a_row", "fp32"),
    "matmul_half": ("mali-g610", ["half_arithmetic"], "layers_in_a_row", "fp16"),
    "matmul_image": ("adreno-750", ["image_texels"], "layers_in_a_row", "fp32"),
    "matmul_half_image": ("adreno-750", ["half_arithmetic", "image_texels"], "layers_in_a_row", "fp16"),
    "matmul_sub_group": ("iris-xe", ["sub_group_size"], "layers_in_a_row", "fp32"),
    "attention_direct": ("mali-g610", [], "attention", "fp32"),
    "reduction_sub_group": ("radeon-780m", ["sub_groups"], "reductions", "fp32"),
    "matvec_sub_group": ("iris-xe", ["sub_groups"], "one_token", "fp32"),
    "attention_few_sub_group": ("iris-xe", ["sub_groups"], "one_token", "fp32"),
    "int8_direct": ("adreno-750", [], "integer_products", "fp32"),
}


def case(build):
    def model():
        built = Model()
        build(built)
        return built

    CASES[build.__name__] = model
    return build


def random_bytes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 128, shape).astype(dtype)


@case
def convolution(m):
    x = m.input(floats(2, 3, 5, 7), ["n", 3, "h", "w"])
    y = m.add("Relu", m.add("Conv", x, floats(12, 3, 3, 3) / 5, floats(12), pads=[1, 0, 2, 1]))
    m.add("Conv", y, floats(10, 6, 2, 1) / 3, group=2, strides=[2, 1])
    m.add("Conv", y, floats(1, 12, 1, 3) / 6)


@case
def thin_convolution(m):
    m.add("Conv", m.input(floats(1, 2, 2, 19), [1, 2, 2, "w"]), floats(4, 2, 3, 3), pads=[1] * 4)


@case
def narrow_groups(m):
    image = m.add("Transpose", m.add("Abs", m.input(floats(1, 3, 5, 12), [1, 3, "w", 12])), perm=[0, 3, 1, 2])
    m.add("Conv", image, floats(12, 4, 3, 3), group=3, pads=[1] * 4)


@case
def large_transpose(m):
    m.add("Transpose", m.input(floats(1001, 35), ["n", 35]))


@case
def products(m):
    # One is deeper than any tile, one taller and one wider.
    m.add("Gemm", m.input(floats(133, 5)), m.input(floats(9, 133) / 11), floats(9), transA=1, transB=1)
    m.add("MatMul", m.input(floats(131, 3)), m.input(floats(3, 5)))
    m.add("MatMul", m.input(floats(2, 4)), floats(4, 130))


@case
def attention(m):
    q, k, v = (m.input(floats(2, n, d), [2, f"n{n}", d]) for n, d in ((19, 6), (37, 6), (37, 10)))
    scores = m.add("Mul", m.add("MatMul", q, m.add("Transpose", k, perm=[0, 2, 1])), np.float32(0.4))
    m.add("MatMul", m.add("Softmax", m.add("Add", scores, m.input(floats(37), ["n37"]))), v)


@case
def a_token(m):
    x = m.add("LayerNormalization", m.input(floats(1, 64)), floats(64))
    gate, up = (m.add("MatMul", x, floats(64, 18, seed=seed) / 8) for seed in range(2))
    m.add("Mul", m.add("Sigmoid", gate), up)
    # These inputs are multiples of their largest over 127, so rounding them to bytes changes nothing.
    whole = np.float32(random_bytes(2, 48))
    whole[:, ::16] = 127
    for level in (0, 4):
        weights = random_bytes(19, 3, 8), floats(19, 3) / 999, random_bytes(19, 2)
        options = {"K": 48, "N": 19, "block_size": 16, "accuracy_level": level, "domain": "com.microsoft"}
        m.add("MatMulNBits", m.input(whole), *weights, **options)
    q, k, v = (m.input(floats(*shape)) for shape in ((3, 1, 6), (261, 6), (261, 10)))
    m.add("MatMul", m.add("Softmax", m.add("MatMul", q, m.add("Transpose", k))), v)


@case
def integer_products(m):
    zero = np.uint8(3)
    m.add(
        "MatMulInteger", m.input(random_bytes(11, 71), ["n", 71]), random_bytes(71, 19, dtype=np.int8), zero
    )
    m.add(
        "ConvInteger", m.input(random_bytes(1, 4, 3, 5)), random_bytes(6, 4, 3, 3), zero, zero, pads=[1] * 4
    )
    # Channels last, so that whole words are loaded and padded.
    words = m.add("Transpose", m.input(random_bytes(1, 2, 3, 16)), perm=[0, 3, 1, 2])
    m.add("ConvInteger", words, random_bytes(4, 16, 3, 3), zero, zero, pads=[1] * 4)


@case
def reductions(m):
    x = m.input(floats(3, 261), ["rows", "length"])
    m.add("Softmax", x)
    m.add("ArgMax", x, axis=1)
    m.add("LayerNormalization", m.input(floats(5, 36)), floats(36), floats(36, seed=1))
    m.add("ReduceSum", m.input(floats(131, 3)), [0])
    m.add("Softmax", m.input(floats(2, 7, 12)), axis=1)
    m.add("GroupNormalization", m.input(floats(2, 6, 5)), floats(6), floats(6, seed=1), num_groups=2)


@case
def elementwise(m):
    x = m.input(floats(1, 6, 5, 19))
    m.add("Conv", x, floats(6, 1, 3, 3), group=6, pads=[1] * 4)
    m.add("MaxPool", x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
    m.add("Erf", m.add("Pad", m.input(floats(3, 37), [3, "n"]), [1, 2, 0, 3], mode="reflect"))
    m.add("Gather", x, m.input(np.array([[-1, 0], [18, 3]])), axis=3)
    m.add("Cast", m.add("Neg", m.input(floats(67, dtype=np.float16))), to=1)
    m.add("Div", m.input(random_bytes(35, dtype=np.int64) << 33), np.int64(-7))


@case
def routines(m):
    x = m.input(floats(2, 301), [2, "n"])
    m.add("CumSum", m.add("Tanh", x), np.int64(1))
    m.add("CumSum", m.input(floats(5, 8)), np.int64(0), reverse=1)
    m.add("TopK", x, [3], outputs=2)
    m.add("TopK", m.input(floats(150)), [150], outputs=2)
    m.add("NonZero", m.input(floats(3, 50) > 0))
    data, rows = m.input(floats(7, 3)), m.input(np.array([[5], [0], [-1]]))
    m.add("ScatterND", data, rows, floats(3, 3))
    m.add(
        "ScatterElements",
        data,
        m.input(random_bytes(9, 3, dtype=np.int64) % 7),
        floats(9, 3),
        reduction="add",
    )


@case
def serial_routines(m):
    m.add("Det", m.input(floats(3, 5, 5)))
    m.add(
        "LSTM",
        m.input(floats(3, 2, 3)),
        floats(2, 20, 3),
        floats(2, 20, 5),
        hidden_size=5,
        direction="bidirectional",
        outputs=3,
    )
    m.add("GRU", m.input(floats(2, 1, 3)), floats(1, 21, 3), floats(1, 21, 7), hidden_size=7, outputs=2)
    boxes, scores = m.input(floats(1, 70, 4)), m.input(floats(1, 2, 70))
    m.add("NonMaxSuppression", boxes, scores, [9], np.float32([0.3]), np.float32([-1]))


@case
def winograd(m):
    x = m.add("Transpose", m.input(floats(1, 11, 13, 32)), perm=[0, 3, 1, 2])
    m.add("Relu", m.add("Conv", x, floats(32, 32, 3, 3) / 17, pads=[1] * 4))


@case
def layers_in_a_row(m):
    # All but the first read whole vectors of an intermediate, which fp16 stores as halves.
    x = m.add("Conv", m.input(floats(2, 3, 5, 7), ["n", 3, 5, "w"]), floats(12, 3, 1, 1))
    x = m.add("Relu", m.add("Conv", x, floats(44, 12, 3, 3) / 10, floats(44), pads=[1] * 4))
    x = m.add("Conv", x, floats(8, 44, 1, 1) / 6)
    m.add("Erf", m.add("Conv", x, floats(38, 4, 2, 1) / 3, group=2))


@case
def one_token(m):
    x = m.add("LayerNormalization", m.input(floats(1, 96)), floats(96), floats(96, seed=1))
    m.add("MatMul", x, floats(96, 44) / 9)
    for queries in (1, 3):
        q, k = m.input(floats(2, queries, 12)), m.input(floats(2, 75, 12), [2, "keys", 12])
        m.add("MatMul", m.add("Softmax", m.add("MatMul", q, m.add("Transpose", k, perm=[0, 2, 1]))), k)
