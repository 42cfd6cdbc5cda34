"""What users import explains itself, in an editor and in `help`."""

import inspect

import pytest

import natter
import natter.events
import natter.testing

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (natter, natter.events, natter.testing)
    for name in module.__all__
}


def methods_and_properties(kind):
    """Its own, and those that it inherits from natter's other classes."""
    for base in kind.__mro__:
        if base.__module__.startswith("natter."):
            for name, member in vars(base).items():
                if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                    yield name


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if callable(value)])
def test_a_public_name_has_a_docstring_and_so_have_its_methods_and_properties(name):
    value = PUBLIC[name]
    docstring = value.__doc__ or ""
    missing = [] if docstring and not docstring.startswith(f"{value.__name__}(") else [name]  # a dataclass makes one up
    if isinstance(value, type):
        missing += [member for member in methods_and_properties(value) if not inspect.getdoc(getattr(value, member))]
    assert missing == []
