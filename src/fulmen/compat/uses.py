"""Finds what a project's files take from Lightning, by reading their syntax. Nothing in them is run."""

import ast
import dataclasses
import re
import warnings
from typing import NamedTuple

from fulmen.names.paths import ROOTS

_CAUGHT = re.compile(r"ImportError|ModuleNotFoundError|AttributeError|\bException|BaseException")
_CONDITION = re.compile(r"TYPE_CHECKING|version|greater|available|hasattr", re.IGNORECASE)
_CLASS_PATH = re.compile(rf"^[\s-]*(?:class_path|_target_|target):\s*['\"]?((?:{'|'.join(ROOTS)})\.[\w.]+)")
_ON_TRAINER = re.compile(r"(?:^|\.)_?trainer\.([\w.]+)$")


class Use(NamedTuple):
    """A dotted name at a line. `how` is "imported", "named" as a type, or "used"."""

    file: str
    line: int
    name: str
    how: str = "used"


@dataclasses.dataclass
class Subclass:
    """One of the project's classes, with the methods that it defines and the members that it takes from `self`."""

    name: str
    bases: list[str]
    methods: list[Use] = dataclasses.field(default_factory=list)
    members: list[Use] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Uses:
    """What a project takes from Lightning. What it takes only after a test, or with a fallback, is left out."""

    names: list[Use] = dataclasses.field(default_factory=list)
    classes: list[Subclass] = dataclasses.field(default_factory=list)
    on_trainer: list[Use] = dataclasses.field(default_factory=list)
    trainer_flags: list[Use] = dataclasses.field(default_factory=list)
    assigned: set[str] = dataclasses.field(default_factory=set)  # attributes that the project sets or tests for
    mentions_lightning: bool = False

    def add_python(self, file: str, source: str | bytes) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of escapes in the project's strings
            tree = ast.parse(source, file)
        _Reader(self, file).visit(tree)

    def add_config(self, file: str, text: str) -> None:
        """A YAML file for `LightningCLI` or Hydra names classes by their paths."""
        for number, line in enumerate(text.splitlines(), 1):
            if match := _CLASS_PATH.match(line):
                self.names.append(Use(file, number, match[1]))
                self.mentions_lightning = True


def _dotted(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name):
            return name
        case ast.Call(ast.Name("super")):
            return "self"
        case ast.Attribute(owner, name) if start := _dotted(owner):
            return f"{start}.{name}"
    return None


def _has_import(statements: list[ast.stmt]) -> bool:
    return any(isinstance(it, (ast.Import, ast.ImportFrom)) for it in statements)


class _Reader(ast.NodeVisitor):
    def __init__(self, uses: Uses, file: str) -> None:
        self.uses, self.file = uses, file
        self.imported: dict[str, str] = {}
        self.how, self.is_guarded = "used", False
        self.within: Subclass | None = None

    def _full(self, dotted: str) -> str:
        first, dot, rest = dotted.partition(".")
        return self.imported.get(first, f".{first}") + dot + rest

    def _note(self, node: ast.expr | ast.alias, name: str, how: str) -> None:
        if name.partition(".")[0] in ROOTS:
            self.uses.mentions_lightning = True
            if not self.is_guarded:
                self.uses.names.append(Use(self.file, node.lineno, name, how))

    def _bind(self, local: str, name: str) -> None:
        """A question mark follows a name that has a fallback. Its uses do not count, but its subclasses do."""
        if not (self.is_guarded and local in self.imported):
            self.imported[local] = name + "?" * self.is_guarded

    def visit_Import(self, node: ast.Import) -> None:
        for it in node.names:
            root = it.name.partition(".")[0]
            self._bind(it.asname or root, it.name if it.asname else root)
            self._note(it, it.name, "imported")

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or "")
        for it in node.names:
            self._bind(it.asname or it.name, f"{module}.{it.name}")
            self._note(it, module if it.name == "*" else f"{module}.{it.name}", "imported")

    def _visit_as(self, nodes: list, how: str | None = None, is_guarded: bool = False) -> None:
        before = self.how, self.is_guarded
        self.how, self.is_guarded = how or self.how, self.is_guarded or is_guarded
        for node in filter(None, nodes):
            self.visit(node)
        self.how, self.is_guarded = before

    def visit_Try(self, node: ast.Try) -> None:
        falls_back = any(it.type is None or _CAUGHT.search(ast.unparse(it.type)) for it in node.handlers)
        self._visit_as([*node.body, *node.handlers], is_guarded=falls_back and _has_import(node.body))
        self._visit_as([*node.orelse, *node.finalbody])

    def visit_If(self, node: ast.If) -> None:
        self.visit(node.test)
        self._visit_as([*node.body, *node.orelse], is_guarded=bool(_CONDITION.search(ast.unparse(node.test))))

    def visit_arg(self, node: ast.arg) -> None:
        self._visit_as([node.annotation], "named")

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._visit_as([node.annotation], "named")
        self._visit_as([node.target, node.value])

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        self._visit_as([node.returns], "named")
        self._visit_as([node.args, *node.decorator_list, *node.body])

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        bases = (_dotted(it.value if isinstance(it, ast.Subscript) else it) for it in node.bases)
        subclass = Subclass(node.name, [self._full(base).replace("?", "") for base in bases if base])
        subclass.methods = [Use(self.file, it.lineno, it.name) for it in node.body if isinstance(it, ast.FunctionDef)]
        self.uses.classes.append(subclass)
        outer, self.within = self.within, subclass
        self.generic_visit(node)
        self.within = outer

    def visit_Call(self, node: ast.Call) -> None:
        called = self._full(_dotted(node.func) or "")
        if (
            called.partition(".")[0].rstrip("?") in ROOTS
            and called.rstrip("?").endswith(".Trainer")
            and not self.is_guarded
        ):
            self.uses.trainer_flags += [Use(self.file, it.lineno, it.arg) for it in node.keywords if it.arg]
        if called == ".hasattr" and isinstance(node.args[-1], ast.Constant):
            self.uses.assigned.add(str(node.args[-1].value))
        is_test = called in (".isinstance", ".issubclass")
        self._visit_as([node.func, *node.keywords, *node.args[:1]])
        self._visit_as(node.args[1:], "named" if is_test else None)

    def visit_Attribute(self, node: ast.Attribute | ast.Name) -> None:
        if (dotted := _dotted(node)) is None:
            return self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            dotted, _, last = dotted.rpartition(".")
            self.uses.assigned.add(last)
        if "?" not in (full := self._full(dotted)):
            self._note(node, full, self.how)
        if self.is_guarded:
            return None
        if match := _ON_TRAINER.search(dotted):
            self.uses.on_trainer.append(Use(self.file, node.lineno, match[1]))
        if self.within is not None and dotted.startswith(("self.", "cls.")):
            self.within.members.append(Use(self.file, node.lineno, dotted.split(".")[1]))
        return None

    visit_Name = visit_Attribute
