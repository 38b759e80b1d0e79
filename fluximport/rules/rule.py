"""What all rules have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fluximport.errors import RuleError
from fluximport.patterns import Pattern
from fluximport.rules.calls import Call

Stored = Literal["out_in", "in_out"]


@dataclass(frozen=True, repr=False)
class Rule(ABC):
    """One item of a rule list, made by a function such as `linear` or `rename`.

    A rule is immutable. It prints as the call that makes it, and rules that are made alike are equal.

    Rules run in four stages, and in list order within a stage:

    1. `skip`, `tie`, `split`, `concat`, `add`, `derive`, `edit` and `weight_norm` edit the PyTorch state dict.
    2. The layer rules, such as `linear` and `conv`, claim tensors and say which leaves they become. The first claim
       on a tensor wins. A rule passes over a module that lacks its tensors, and refuses a weight of the wrong rank.
    3. `rename` and `stack` move paths.
    4. `fresh`, `quantized`, `lora` and the expectations meet the model, and rules are inferred for what is left.

    So the first two stages see the file's names, after `select` and `strip_prefix` and before any `rename`.

    A rule may match nothing, so that one list can serve several files. The plan lists such rules. Three are errors,
    since a slip in them would change the result unseen: a `fresh` that matches nothing, an `edit` whose steps reach
    no tensor, and a layer rule with steps, a layout or `to=` that nearly names a layer that was inferred instead.

    | In a pattern | Matches |
    |---|---|
    | `*` | Any text within a segment |
    | `**` | Zero or more segments |
    | `{i}`, `{path**}` | The same, and captures it for use in a target |
    | `{2*i+1}` | The numbers 1, 3, 5 and so on, and captures 0, 1, 2 as `i` |
    | `layers.{-1}` | The highest number that the checkpoint has under that name; `{-2}` is the one before |
    | `""` | The top level |

    | In a target | Stands for |
    |---|---|
    | `{i}`, `{path}` | The capture |
    | `{4*i+1}`, `{i-1}` | A sum of it, as for linen's automatic names: `to="Dense_{2*i+1}"` |
    | `Dense_{-1}` | The highest number that `like` has under that name; `{-2}` is the one before |

    A target is a whole dotted path, without the collection. With `like`, `x.0` finds whichever of `x_0`, `x/0`,
    `x/layers_0` and `x/layers/0` exists. Without it, an index joins its parent as in linen: `blocks.0.mlp` becomes
    `["blocks_0"]["mlp"]`, and a leading `0` becomes `layers_0`.

    Examples:
        >>> rule = fx.linear("blocks.{i}.fc", to="layers.{i}.dense")
        >>> rule
        linear('blocks.{i}.fc', to='layers.{i}.dense')
        >>> rule == fx.linear("blocks.{i}.fc", to="layers.{i}.dense", stored="out_in")
        True
    """

    pattern: Pattern
    """The names that the rule applies to."""

    @property
    @abstractmethod
    def call(self) -> Call:
        """The function and the arguments that make the rule. Its text, wherever it is shown, comes from this."""

    @property
    def mixes_layouts(self) -> bool:
        """Whether the rule shows that the file stores some linear weights as [in, out]."""
        return False

    @cached_property
    def holds_size(self) -> bool:
        """Whether an `fx.size` stands for one of the rule's numbers."""
        return self.call.uses("size")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        # Advice plans again for each fix that it tries, and every plan names the rules that matched nothing.
        return repr(self.call)


def checked_rules(rules: object) -> list[Rule]:
    """The rules as a flat list."""
    if isinstance(rules, Rule):
        return [rules]
    if isinstance(rules, str | Mapping) or not isinstance(rules, Iterable):
        raise RuleError(
            f"a {type(rules).__name__} is not a rule. Rules are a list such as [fx.linear('fc'), fx.norm('ln')], "
            "and a model goes in like=."
        )
    return [rule for item in rules for rule in checked_rules(item)]


def is_in_out(stored: Stored) -> bool:
    """Whether a `stored=` option says [in, out]. It refuses any value but the two."""
    if stored not in ("out_in", "in_out"):
        raise RuleError(f"stored= is 'out_in' (torch.nn.Linear) or 'in_out' (GPT-2's Conv1D), not {stored!r}")
    return stored == "in_out"


def stored_option(in_out: bool) -> Stored | None:
    """The `stored=` that a rule prints, or None for the default."""
    return "in_out" if in_out else None
