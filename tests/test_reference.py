"""Every public name is in the API reference, and explains and completes its arguments."""

import dataclasses
import inspect
import pkgutil
import pydoc
import re
from pathlib import Path

import jedi
import pytest

import advnoise
from advnoise._helpers.docstrings import explained
from advnoise.attacks import functional

ROOT = Path(__file__).parents[1]
DIRECTIVE = re.compile(r"^\.\. auto\w+:: ([\w.]+)(\(\))?\n(?:   :members: (.*)\n)?", re.MULTILINE)
LISTED = [
    entry
    for page in sorted(ROOT.glob("docs/api/*.rst"))
    for entry in DIRECTIVE.findall(page.read_text())
]


def public_names(module):
    """Those in ``__all__`` or, without one, what the module defines."""
    defined = [
        n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
    ]
    for name in getattr(module, "__all__", [name for name in defined if name[0] != "_"]):
        value = getattr(module, name)
        yield from public_names(value) if inspect.ismodule(value) else [f"{module.__name__}.{name}"]


def listed_callables():
    """A class that is listed as ``Name()`` is one that users get, and do not build."""
    for name, given, members in LISTED:
        names = [name] * (not given) + [f"{name}.{one}" for one in members.split(", ") if one]
        for one in names:
            owner, _, last = one.rpartition(".")
            value = getattr(pkgutil.resolve_name(owner), last, None)
            if callable(value) and not (
                inspect.isclass(value) and issubclass(value, BaseException)
            ):
                yield one


def parameters(value):
    return [name for name in inspect.signature(value).parameters if name != "self"]


def is_attack(value):
    return inspect.isclass(value) and issubclass(value, advnoise.Attack)


ATTACKS = [name for name in advnoise.__all__ if is_attack(getattr(advnoise, name))]
FUNCTIONS = [name for name in advnoise.__all__ if name in vars(functional) and name.islower()]
OURS = {"Attack", "Cascade", "Custom", "Restarts"}


def test_the_reference_lists_every_public_name_once():
    listed = [name for name, *_ in LISTED]
    assert set(public_names(advnoise)) - set(listed) == set()
    assert len(listed) == len(set(listed))


@pytest.mark.parametrize("name", [*listed_callables()])
def test_every_parameter_is_explained(name):
    value = pkgutil.resolve_name(name)
    known = {*explained(value), *re.findall(r"``(\w+)", value.__doc__)}
    if inspect.isclass(value):
        known |= set(re.findall(r'^    (\w+): .*\n    """', inspect.getsource(value), re.MULTILINE))
    assert set(parameters(value)) - known == set()


@pytest.mark.parametrize("name", ATTACKS + FUNCTIONS)
def test_help_explains_each_argument_of_an_attack_and_no_other(name):
    attack = getattr(advnoise, name)
    assert set(explained(attack)) == set(parameters(attack))
    shown = pydoc.render_doc(attack, renderer=pydoc.plaintext)
    assert all(entry.split("\n")[0] in shown for entry in explained(attack).values())


@pytest.mark.parametrize("name", sorted(set(ATTACKS) - OURS))
def test_an_attack_has_its_formula_and_its_paper(name):
    attack = getattr(advnoise, name)
    assert ".. math::" in attack.__doc__ and "<https://arxiv.org/abs/" in attack.__doc__
    assert set(attack.norms) <= set(re.findall(r'"(l\w+)"', explained(attack)["norm"]))


def test_a_subclass_keeps_its_own_words_and_gains_the_rest():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Mine(advnoise.FMN):
        """Mine.

        Args:
            steps: My steps,

                note: in two paragraphs.

        Example:
            Last.
        """

    entries = explained(Mine)
    assert entries.pop("steps") == "    steps: My steps,\n\n        note: in two paragraphs.\n"
    assert entries == {k: v for k, v in explained(advnoise.FMN).items() if k != "steps"}
    assert Mine.__doc__.startswith("Mine.\n\nArgs:\n") and Mine.__doc__.endswith("\n    Last.")


def completions(call):
    project, environment = jedi.Project(ROOT), jedi.InterpreterEnvironment()
    script = jedi.Script(f"import advnoise\n{call}", project=project, environment=environment)
    return {one.name for one in script.complete()}


def test_jedi_completes_the_public_names():
    assert set(advnoise.__all__) <= completions("advnoise.")


@pytest.mark.parametrize("name", [*ATTACKS, *FUNCTIONS, "PGD.run", "evaluate", "universal_noise"])
def test_jedi_completes_the_arguments(name):
    source = {"Cascade": "Attack", "universal_noise": "UniversalNoise"}.get(name, name)
    expected = set(parameters(pkgutil.resolve_name(f"advnoise.{source}"))) - {"settings"}
    assert {f"{one}=" for one in expected} <= completions(f"advnoise.{name}(")
