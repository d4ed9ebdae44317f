from tests.compatibility import surface


def test_nothing_public_is_gone_or_changed():
    assert surface.listed() - surface.current() == set()


def test_all_that_is_public_is_listed():
    assert surface.current() - surface.listed() == set(), "Run `make reference`."
