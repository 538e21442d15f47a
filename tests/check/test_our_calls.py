"""After a port, names are strings, which no import and no linter would catch."""

import pytest

IMPORTS = "import compat, compat as ours, pytest\nfrom compat import resolve\n"


@pytest.mark.parametrize(
    ("code", "replacement"),
    [
        ("compat.resolve('QuantisedTensor', None)", "Did you mean 'QuantizedTensor'"),
        ("compat.resolve('QuantisedTensor')", "Did you mean 'QuantizedTensor'"),
        ("def f(): return resolve('QuantisedTensor', None)", "Did you mean 'QuantizedTensor'"),
        ("def f(): return ours.resolve('QuantisedTensor', None)", "Did you mean 'QuantizedTensor'"),
        ("compat.resolve('transformer_engine.pytorch.Lineer', None)", "Did you mean 'Linear'"),
        ("compat.resolve('FP8GlobalStateManager.is_fp8_enabeld', None)", "'is_fp8_enabled'"),
        ("compat.resolve('te.Linear', None)", "Give a bare name"),
        ("compat.resolve('Linear4bit', None)", "Give one's full path"),
        ("compat.resolve('a..b', None)", "neither a name nor a dotted path"),
        ("compat.accepts('Lineer', 'bias')", "Did you mean 'Linear'"),
        ("compat.accepts('Linear', 'delay_wgrad')", "Did you mean 'delay_wgrad_compute'"),
        ("compat.accepts('DotProductAttention', 'num_splits')", "# compat: ignore"),  # forward's
        ("compat.installed('torch', '2.9')", "such as '>=2.9'"),
        ("compat.supports('fp4')", "Did you mean 'nvfp4'"),
        ("compat.require('FP8')", "Did you mean 'fp8'"),
        ("compat.adapt('fp8_autocast')", "use compat.adapt('autocast')"),
    ],
)
def test_a_call_that_can_never_succeed(checkout, code, replacement):
    checkout.write("code.py", IMPORTS + code)
    (finding,) = checkout.findings("--te", ">=2.8")
    assert (finding["line"], finding["kind"]) == (3, "unsatisfied")
    assert replacement in finding["replacement"]


def test_what_may_exist_is_no_finding(checkout):
    source = """
        import compat, pytest, torch
        compat.resolve("get_workspace", None)  # in releases outside the range
        compat.resolve("MXFP4Tensor", None), compat.accepts("Linear", "use_fsdp2")  # AMD's
        compat.resolve("transformer_engine_torch.rmsnorm_fwd"), compat.resolve("multi_tensor_scale")
        compat.resolve("transformer_engine.__version__"), compat.resolve("Linear.parameters")
        compat.resolve("LlamaModel"), compat.resolve("transformers.models.llama.LlamaModel")
        compat.accepts("RMSNorm", "device"), compat.accepts("parallel_cross_entropy", "_input")
        compat.resolve("NextYearsTensor", None)  # compat: ignore
        if torch.version.hip:
            compat.resolve("NewInTheFork", None)
        with pytest.raises(ImportError):
            compat.resolve("QuantisedTensor")
        def find(name): return compat.resolve(name, None)
        find("NextYearsTensor")
        for name in ("fp8", "mxfp4"):
            compat.supports(name), compat.supports("mxfp4"), compat.adapt("autocast")
    """
    checkout.assert_marked(source, "--te", ">=2.12", "--transformers", ">=5")


def test_a_resolved_package_is_followed_as_an_imported_one(checkout):
    source = """
        from compat import resolve
        te = resolve("transformer_engine", None)
        def build():
            te.pytorch.autocast  # attribute 2.8-2.8
        def attend():
            resolve("DotProductAttention")(1, 2, return_max_logit=True)  # keyword 2.8-2.8
    """
    checkout.assert_marked(source)
