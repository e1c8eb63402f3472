import onnx

from tests.operator_table import PAGE, SCHEMA_HEADING, built_in, onnx_release, page


def test_the_page_is_current():
    committed, generated = PAGE.read_text(), page()
    if onnx_release() not in committed:
        committed, generated = (text.partition(SCHEMA_HEADING)[0] for text in (committed, generated))
    assert committed == generated, "run: make operators"


def test_definitions_take_every_attribute_of_every_version_from_opset_7():
    definitions, missing = built_in()[""], set()
    for name in {definition.name for definition in definitions}:
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(name, opset) and not (schema := onnx.defs.get_schema(name, opset)).deprecated:
                serving = [d for d in definitions if d.name == name and d.since <= opset]
                assert serving, f"{name} has no definition for opset {opset}"
                missing |= {
                    (name, attribute) for attribute in set(schema.attributes) - set(serving[-1].attributes)
                }
    # The loader turns sparse values into dense ones.
    assert missing == {("Constant", name) for name in ("sparse_value", "value_string", "value_strings")}
