"""The public names are documented, and the released ones still import."""

import inspect

import pytest

import bayesnn
from bayesnn import evaluation, pac_bayes
from bayesnn.data.mnist import load_images

PUBLIC = {n: getattr(m, n) for m in (bayesnn, evaluation, pac_bayes) for n in m.__all__}


@pytest.mark.parametrize("name", [*PUBLIC, "load_images"])
def test_a_docstring_explains_each_argument_and_the_result(name):
    value = PUBLIC.get(name, load_images)
    doc = value.__doc__
    if inspect.isclass(value):
        has_arguments = inspect.isfunction(vars(value).get("__init__"))
        is_result = value in (bayesnn.Evidence, bayesnn.Certificate)
        if has_arguments and not is_result and len(inspect.signature(value).parameters):
            assert "Args:" in doc
        assert doc
        return
    signature = inspect.signature(value)
    assert [
        each for each in signature.parameters if f" {each}: " not in doc.replace("**", "")
    ] == []
    assert "Returns:" in doc or "None" in str(signature.return_annotation)
    assert "Any" not in str(signature.return_annotation).partition("[")[0]
