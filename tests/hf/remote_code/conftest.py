import pytest
import transformers
from transformers import dynamic_module_utils

import compat

IS_5 = not transformers.__version__.startswith("4.")
needs_5 = pytest.mark.skipif(not IS_5, reason="transformers 4 gets no aliases")


@pytest.fixture(scope="module")
def aliases(tmp_path_factory):
    """Installed, with a folder of its own for the copies that `trust_remote_code` makes."""
    modules = str(tmp_path_factory.getbasetemp() / "modules")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", modules)
        patch.syspath_prepend(modules)
        with compat.install_aliases(packages=["transformers"]) as handle:
            yield handle
