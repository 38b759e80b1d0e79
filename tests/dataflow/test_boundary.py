"""Only `dataflow` reads jaxprs. `lint-imports` cannot see attributes, or tell the modules of JAX apart."""

import ast
import re
from pathlib import Path

import pytest

import fluximport

PACKAGE = Path(fluximport.__file__).parent
INNER_JAX = re.compile(r"jax\.(extend|_src|interpreters|core(?!$|\.Tracer|\.eval_context))")
OF_PROGRAMS = {"primitive", "eqns", "invars", "outvars", "jaxpr"}
# Other things have these names too, so they count only on what may be a node of the graph.
OF_NODES = {"params", "equation", "callers"}


def breaches(source):
    found = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found += [alias.name for alias in node.names if INNER_JAX.match(alias.name)]
        elif isinstance(node, ast.ImportFrom):
            found += [alias.name for alias in node.names if INNER_JAX.match(f"{node.module}.{alias.name}")]
        elif isinstance(node, ast.Attribute):
            text = ast.unparse(node)
            may_be_node = "fluximport.dataflow" in source or "node" in text
            if node.attr in OF_PROGRAMS or INNER_JAX.match(text) or (node.attr in OF_NODES and may_be_node):
                found.append(text)
    return found


def test_no_other_package_reads_a_jaxpr_or_a_primitive():
    others = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "dataflow"]
    assert not {path.name: found for path in others if (found := breaches(path.read_text()))}


@pytest.mark.parametrize(
    "source", ["from jax.extend.core import Var", "jax.core.Literal", "node.params", "x.primitive"]
)
def test_a_breach_is_seen(source):
    assert breaches(source)
