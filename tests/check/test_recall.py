"""The tool that plants faults and counts those that `check` finds."""

from tools.check_recall import measure


def test_it_plants_each_kind_and_tells_found_from_missed(checkout):
    source = """
        import transformer_engine.pytorch as te
        def build():
            if is_te_min_version("2.9"):
                te.autocast(enabled=True)
            te.checkpoint(print, lands_in_kwargs=1)
        te.Linear  # compat: ignore
    """
    checkout.write("code.py", source)
    results = measure(checkout.root, {"te": ">=2.8"}, count=10, seed=0)
    assert sorted((fault.kind, fault.line, is_found) for fault, is_found in results) == [
        ("attribute", 5, True),
        ("attribute", 6, True),
        ("attribute", 7, False),
        ("gate", 4, True),
        ("import", 2, True),
        ("keyword", 5, True),
        ("new gate", 4, True),
    ]
