"""Reads the signatures and Google-style docstrings of the public interface."""

import ast
import inspect
import re
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import quantlib

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n", re.MULTILINE)
_ITEM = re.compile(r"^([*\w]+): ", re.MULTILINE)
# Methods that only PyTorch or quantlib itself calls.
_INTERNAL = {"extra_repr", "fusable_layers", "fusable_weight"}


class Docstring(NamedTuple):
    """The text before the first section, and each section's text without its indentation."""

    description: str
    sections: dict[str, str]

    @classmethod
    def parse(cls, text: str | None) -> "Docstring":
        description, *parts = _SECTION.split(inspect.cleandoc(text or ""))
        bodies = [re.sub(r"(?m)^    ", "", body).strip() for body in parts[1::2]]
        return cls(description.strip(), dict(zip(parts[::2], bodies, strict=True)))

    def items(self, section: str) -> list[tuple[str, str]]:
        """The name and the text of each item of a section such as Args."""
        parts = _ITEM.split(self.sections.get(section, ""))[1:]
        return [(name, inspect.cleandoc(text)) for name, text in zip(parts[::2], parts[1::2], strict=True)]


class Entry(NamedTuple):
    """A public function, class, method or property.

    `parameters` are written as in a signature, and are None for what users do not call. `fields` are the public fields
    of a dataclass or a named tuple.
    """

    name: str
    path: str
    parameters: list[str] | None
    docstring: Docstring
    fields: tuple[str, ...] = ()
    members: tuple["Entry", ...] = ()


def _literal(value: object) -> str:
    """A default as source text. Those in use are builtins and dtypes, whose reprs do not vary."""
    if isinstance(value, str):
        return f'"{value}"'
    if type(value) is int and value >= 2**20:
        return f"{value:_}"
    return repr(value)


def _parameters(target: Any) -> list[str]:
    written: list[str] = []
    for parameter in inspect.signature(target).parameters.values():
        if parameter.kind is Parameter.KEYWORD_ONLY and not any(text.startswith("*") for text in written):
            written.append("*")
        stars = "*" * (parameter.kind is Parameter.VAR_POSITIONAL) + "**" * (parameter.kind is Parameter.VAR_KEYWORD)
        default = "" if parameter.default is Parameter.empty else f"={_literal(parameter.default)}"
        if parameter.name != "self":
            written.append(stars + parameter.name + default)
    return written


def _own_docstring(target: Any) -> Docstring:
    """The docstring in the source, and not one that is inherited or that a dataclass or a named tuple makes up."""
    text = target.__doc__ or ""
    return Docstring.parse(None if text.startswith(f"{getattr(target, '__name__', '')}(") else text)


def _members(kind: type) -> tuple[Entry, ...]:
    members = []
    for name, member in vars(kind).items():
        if name.startswith("_") or name in _INTERNAL:
            continue
        path, target = f"{kind.__name__}.{name}", getattr(kind, name)
        if isinstance(member, property):
            members.append(Entry(path, path, None, _own_docstring(member)))
        elif inspect.isfunction(member) or isinstance(member, (classmethod, staticmethod)):
            members.append(Entry(path, path, _parameters(target), _own_docstring(target)))
    return tuple(members)


def read_object(target: Any, *, called: bool = True) -> Entry:
    """The entry of a function or a class. If users only receive or catch it, it is not `called`."""
    name, is_class = target.__name__, isinstance(target, type)
    annotated = inspect.get_annotations(target) if is_class and not called else {}
    fields = tuple(field for field in annotated if not field.startswith("_"))
    parameters, members = _parameters(target) if called else None, _members(target) if is_class else ()
    return Entry(name, f"quantlib.{name}", parameters, _own_docstring(target), fields, members)


def _source(node: ast.expr) -> str:
    return _literal(node.value) if isinstance(node, ast.Constant) else ast.unparse(node)


def _init_parameters(arguments: ast.arguments) -> list[str]:
    def written(names: list[ast.arg], defaults: list[Any]) -> list[str]:
        pairs = zip(names, [None] * (len(names) - len(defaults)) + defaults, strict=True)
        return [name.arg + ("" if default is None else f"={_source(default)}") for name, default in pairs]

    keywords = written(arguments.kwonlyargs, arguments.kw_defaults)
    star = [f"*{arguments.vararg.arg}"] if arguments.vararg else ["*"] * bool(keywords)
    rest = [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    return [*written(arguments.args, arguments.defaults)[1:], *star, *keywords, *rest]


def _field_parameters(kind: ast.ClassDef) -> list[str]:
    positional: list[str] = []
    keywords: list[str] = []
    for node in kind.body:
        if not isinstance(node, ast.AnnAssign):
            continue
        options = {} if node.value is None else {"default": _source(node.value)}
        if isinstance(node.value, ast.Call):
            options = {str(option.arg): _source(option.value) for option in node.value.keywords}
        if options.get("init") != "False":
            text = ast.unparse(node.target) + (f"={options['default']}" if "default" in options else "")
            (keywords if options.get("kw_only") == "True" else positional).append(text)
    return [*positional, *["*"] * bool(keywords), *keywords]


def read_source(path: str) -> Entry:
    """The entry of a class such as "lightning.FP8Precision", whose module cannot be imported without its framework.

    Its methods are left out, since only the framework calls them.
    """
    module, name = path.split(".")
    tree = ast.parse(Path(quantlib.__file__).with_name(f"{module}.py").read_text(encoding="utf-8"))
    kind = next(node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name)
    init = next((node for node in kind.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"), None)
    parameters = _field_parameters(kind) if init is None else _init_parameters(init.args)
    return Entry(name, f"quantlib.{path}", parameters, Docstring.parse(ast.get_docstring(kind)))
