"""Finds the string constants in Python source that may name a variable, and how each is used."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
#: A constant inside one of these is used as the whole expression is.
_CONTAINERS = (ast.Tuple, ast.List, ast.Set, ast.JoinedStr, ast.BinOp, ast.Starred)
_REMOVERS = ("delenv", "delitem", "unsetenv")
_SETTERS = ("putenv", "setenv", "setitem")
_CASE_METHODS = ("lower", "upper", "casefold")
_PATTERN_FUNCTIONS = ("endswith", "search", "match", "fullmatch", "fnmatch", "fnmatchcase", "find")
_SETTINGS_CONTAINER = re.compile(r"(?i)((dict|set|list)\()?[^(]*(env|conf|setting)")
_ACCESSOR = re.compile(r"_?((get|read|require)_?)?env(iron)?(_?(var|bool|flag|int|list|str))?")


class Usage(Enum):
    """How the surrounding expression uses a constant."""

    #: A key of `os.environ`, or the argument of `os.getenv`.
    ENVIRON_KEY = auto()
    #: A key that is read from any other mapping, which may be a copy of the environment.
    KEY = auto()
    #: The first argument of a function such as `get_env` or `env.bool`.
    ACCESSOR_KEY = auto()
    #: No constant has this usage. To request it is to match each `KEY` in any case.
    CASELESS_KEY = auto()
    PREFIX = auto()
    #: A suffix, a substring or a pattern with which a loop tests the names of variables.
    NAME_PATTERN = auto()
    #: A variable that is set, removed or filtered out.
    OVERRIDE = auto()
    OTHER = auto()


class Constant(NamedTuple):
    """One use of a string constant. `statement_lines` is the span of its statement."""

    text: str
    usage: Usage
    line: int
    statement_lines: range


@dataclass(eq=False)
class CodeBlock:
    """An outermost function or method, or all the code that importing a module runs."""

    lines: range
    #: A reference to one of these identifiers may call the function. Empty for a module's code.
    aliases: set[str] = field(default_factory=set)
    references: set[str] = field(default_factory=set)
    constants: list[Constant] = field(default_factory=list)
    #: It removes the variables that it enumerates, so its constants name what it does not read.
    removes_variables: bool = False
    #: It changes the case of the names that it enumerates.
    converts_case: bool = False
    #: It passes an `env` argument, so a copy that it makes is meant for another process.
    passes_environment: bool = False
    #: The lines that copy the environment only to restore it, or to compare it with a later state.
    snapshot_lines: set[int] = field(default_factory=set)


def parse_blocks(source: bytes) -> list[CodeBlock]:
    """Return the module's own block, followed by one for each function."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _BlockParser(ast.parse(source)).blocks
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return [CodeBlock(range(0))]


class _BlockParser:
    """Splits one syntax tree into `blocks`."""

    def __init__(self, tree: ast.Module) -> None:
        self.blocks = [CodeBlock(range(0))]
        self._parents = {
            child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)
        }
        #: The strings that module and class bodies assign, by identifier.
        self._assigned: dict[str, list[str]] = {}
        class_bodies = (node.body for node in tree.body if isinstance(node, ast.ClassDef))
        for body in (tree.body, *class_bodies):
            for statement in body:
                if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                    target = getattr(statement, "target", None) or vars(statement)["targets"][0]
                    self._assigned[_get_identifier(target)] = [*_list_strings(statement.value)]
        self._snapshots = {name for node in self._parents for name in _list_snapshots(node)} - {""}
        self._visit_node(tree, self.blocks[0], range(0))

    def _visit_node(self, node: ast.AST, block: CodeBlock, statement_lines: range) -> None:
        if isinstance(node, ast.stmt):
            statement_lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        targets = node.targets if isinstance(node, ast.Assign) else ()
        if _list_snapshots(node) or not self._snapshots.isdisjoint(map(_get_identifier, targets)):
            block.snapshot_lines.update(statement_lines)
        if isinstance(node, _FUNCTIONS) and not block.aliases:
            block = self._add_function(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            return  # a docstring
        elif isinstance(node, ast.keyword) and node.arg:
            block.passes_environment |= node.arg == "env"
            block.constants.append(Constant(node.arg, Usage.OVERRIDE, node.lineno, statement_lines))
        elif isinstance(node, ast.alias) and node.asname:
            block.references.add(node.name)
        elif isinstance(node, ast.expr):
            self._add_expression(node, block, statement_lines)
        for child in ast.iter_child_nodes(node):
            self._visit_node(child, block, statement_lines)

    def _add_function(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> CodeBlock:
        first_line = min(part.lineno for part in (node, *node.decorator_list))
        block = CodeBlock(range(first_line, (node.end_lineno or first_line) + 1), {node.name})
        if node.name.startswith("__") and isinstance(owner := self._parents[node], ast.ClassDef):
            block.aliases = {owner.name}
        for decorator in node.decorator_list:  # `@cli.command()` registers it with `cli`
            if isinstance(callee := getattr(decorator, "func", decorator), ast.Attribute):
                block.aliases.add(_get_identifier(callee.value))
        self.blocks.append(block)
        return block

    def _add_expression(self, node: ast.expr, block: CodeBlock, statement_lines: range) -> None:
        texts = [*_list_strings(node)] if isinstance(node, ast.Constant) else []
        if (identifier := _get_identifier(node)) and isinstance(vars(node)["ctx"], ast.Load):
            block.references.add(identifier)
            block.converts_case |= identifier in _CASE_METHODS and self._uses_variable_name(node)
            texts = self._assigned.get(identifier, [])
            block.removes_variables |= not texts and self._is_removed_key(node)
            texts = texts or self._list_loop_values(node)
        if texts:
            usage = self._classify_usage(node, texts[0])
            block.constants += (Constant(t, usage, node.lineno, statement_lines) for t in texts)

    def _list_loop_values(self, variable: ast.expr) -> list[str]:
        """Return the string constants that an enclosing loop assigns to `variable`."""
        for loop in self._iter_loops(variable) if isinstance(variable, ast.Name) else ():
            if _get_identifier(loop.target) == _get_identifier(variable):
                if identifier := _get_identifier(loop.iter):
                    return self._assigned.get(identifier, [])
                return [*_list_strings(loop.iter)]
        return []

    def _iter_loops(self, expression: ast.AST) -> Iterator[ast.For | ast.comprehension]:
        """Yield the loops that enclose `expression`, from the innermost outward."""
        node = self._parents.get(expression)
        while node:
            yield from [node] if isinstance(node, ast.For) else getattr(node, "generators", ())
            node = self._parents.get(node)

    def _uses_variable_name(self, expression: ast.AST) -> bool:
        """Return True if `expression` uses the key of a loop over the environment or a copy."""
        keys = {
            _get_identifier((getattr(loop.target, "elts", None) or [loop.target])[0])
            for loop in self._iter_loops(expression)
            if "env" in ast.unparse(loop.iter).lower()
        }
        nodes = ast.walk(expression) if keys else ()
        return any(isinstance(node, ast.Name) and node.id in keys for node in nodes)

    def _is_removed_key(self, node: ast.expr) -> bool:
        parent = self._parents[node]
        if isinstance(parent, ast.Subscript):
            return node is parent.slice and isinstance(parent.ctx, ast.Del)
        if not (isinstance(parent, ast.Call) and parent.args[:1] == [node]):
            return False
        callee = _get_identifier(parent.func)
        is_discarded = isinstance(self._parents[parent], ast.Expr)
        return callee in _REMOVERS or (callee == "pop" and is_discarded)

    def _classify_usage(self, node: ast.AST, text: str) -> Usage:
        while isinstance(parent := self._parents[node], _CONTAINERS):
            node = parent
        match parent:
            case ast.Dict(keys=keys) if node in keys:
                return Usage.OVERRIDE
            case ast.Subscript(value=mapping, slice=key, ctx=context) if node is key:
                is_read = isinstance(context, ast.Load)
                return _classify_key(mapping, text) if is_read else Usage.OVERRIDE
            # The container is more often a text, such as a command's output.
            case ast.Compare(ops=[ast.In() | ast.NotIn()], left=key, comparators=[container]) if (
                node is key
                and _SETTINGS_CONTAINER.match(ast.unparse(container))
                and not self._uses_variable_name(container)
            ):
                return _classify_key(container, text)
            case ast.Compare() | ast.Call() if self._is_filtered_out(parent):
                return Usage.OVERRIDE
            case ast.Compare() if self._uses_variable_name(parent):
                is_substring = node is parent.left and isinstance(parent.ops[0], ast.In | ast.NotIn)
                return Usage.NAME_PATTERN if is_substring else Usage.KEY
            case ast.keyword(arg=str(keyword)) if "prefix" in keyword:
                return Usage.PREFIX
            case ast.Call(args=arguments) if node in arguments:
                return self._classify_argument(parent, node, text)
        return Usage.OTHER

    def _classify_argument(self, call: ast.Call, argument: ast.AST, text: str) -> Usage:
        callee, owner = _get_identifier(call.func), getattr(call.func, "value", None)
        is_discarded = isinstance(self._parents[call], ast.Expr)
        if callee in (*_REMOVERS, *_SETTERS) or (callee == "pop" and is_discarded):
            return Usage.OVERRIDE
        if callee == "startswith" or "prefix" in callee:
            return Usage.PREFIX
        if callee in _PATTERN_FUNCTIONS and self._uses_variable_name(call):
            return Usage.NAME_PATTERN
        if argument is not call.args[0]:
            return Usage.OTHER
        if callee == "getenv":  # on any object but `os`, it is the C library's
            return Usage.KEY if owner and _get_identifier(owner) != "os" else Usage.ENVIRON_KEY
        if owner and callee in ("get", "pop", "setdefault"):
            return _classify_key(owner, text)
        is_accessor = _ACCESSOR.fullmatch(callee) or (owner and _get_identifier(owner) == "env")
        return Usage.ACCESSOR_KEY if is_accessor else Usage.OTHER

    def _is_filtered_out(self, condition: ast.AST) -> bool:
        """Return True if `condition` is part of a filter's deny list, or an exception to one.

        Such a filter passes on the variables that it does not name, and so reads none by name.
        """
        conditions = [condition]
        while isinstance(parent := self._parents[conditions[-1]], ast.BoolOp | ast.UnaryOp):
            conditions.append(parent)
        is_branch = isinstance(parent, ast.If) and self._uses_variable_name(conditions[-1])
        if not (is_branch or isinstance(parent, ast.comprehension)):
            return False
        keeps_if_true = not (is_branch and isinstance(vars(parent)["body"][-1], ast.Continue))
        for node in reversed(conditions):
            if _is_true_without_match(node) is keeps_if_true:
                return True
            keeps_if_true ^= isinstance(node, ast.UnaryOp)
        return False


def _is_true_without_match(condition: ast.AST) -> bool:
    """Return the value of a filter's `condition` for a name that matches none of its constants."""
    match condition:
        case ast.BoolOp(op=operator, values=operands):
            combine = any if isinstance(operator, ast.Or) else all
            return combine(map(_is_true_without_match, operands))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return not _is_true_without_match(operand)
    operators = getattr(condition, "ops", ())
    return any(isinstance(operator, ast.NotIn | ast.NotEq) for operator in operators)


def _list_snapshots(node: ast.AST) -> list[str]:
    """Return the identifiers that `node` restores `os.environ` from, or compares it with."""
    match node:
        case (
            ast.Call(func=ast.Attribute(value=mapping, attr="update"), args=[snapshot])
            | ast.Call(args=[ast.Attribute(value=mapping, attr="update"), snapshot])
        ) if _get_identifier(mapping) == "environ" and _get_identifier(snapshot):
            return [_get_identifier(snapshot)]
        case ast.Compare(left=left, ops=[ast.Eq() | ast.NotEq()], comparators=[right]):
            for operand, other in ((left, right), (right, left)):
                if ast.unparse(operand) in ("os.environ", "dict(os.environ)", "os.environ.copy()"):
                    return [_get_identifier(other)]
    return []


def _classify_key(mapping: ast.expr, text: str) -> Usage:
    if (identifier := _get_identifier(mapping)) in ("environ", "environb"):
        owner = getattr(mapping, "value", None)
        return Usage.KEY if owner and _get_identifier(owner) != "os" else Usage.ENVIRON_KEY
    # Other mappings have keys such as NAME and HOST too, and a shell may export those.
    is_plausible = "_" in text or re.search("(?i)env", identifier or ast.unparse(mapping))
    return Usage.KEY if is_plausible else Usage.OTHER


def _get_identifier(node: ast.AST) -> str:
    """Return `name` for the expressions `name` and `owner.name`, or else ""."""
    return node.id if isinstance(node, ast.Name) else vars(node).get("attr", "")


def _list_strings(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
        yield node.value if isinstance(node.value, str) else node.value.decode("latin-1")
    elif isinstance(node, ast.Tuple | ast.List | ast.Set):
        for element in node.elts:
            yield from _list_strings(element)
