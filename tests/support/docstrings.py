"""Running the example in a function's docstring."""

import doctest


def assert_example_passes(function):
    example = doctest.DocTestParser().get_doctest(function.__doc__, {}, function.__name__, None, None)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed
