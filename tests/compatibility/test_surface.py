from tools import surface


def test_the_snapshot_is_of_todays_commands_keys_and_functions():
    fix = "Run `make generated`. A name that is gone or changed also needs its upgrade step in CHANGELOG.md."
    assert surface.current() == surface.listed(), fix
