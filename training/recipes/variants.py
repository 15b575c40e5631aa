"""A `[with_method.NAME]` table holds the keys that change when the method is that one."""

from typing import Any

from gbn_core.errors import InputError
from gbn_core.names import NORMS
from training.recipes.schema import Recipe
from training.recipes.validation import validated

# Runs of one recipe must stay comparable, and a table must not choose among the tables.
_FIXED = ("format", "choose", "data", *NORMS, "method", "sweep", "with_method")


def keys_for(recipe: Recipe, method: Any) -> dict[str, Any]:
    """A table's name may list several methods. The later table wins."""
    tables = (recipe.with_method or {}).items()
    return {key: table[key] for names, table in tables if method in names.split() for key in table}


def variant_for(recipe: Recipe, method: Any) -> Recipe:
    """The recipe as it stands for that method, without the tables."""
    if method == "auto":  # The tables wait for the choice.
        return recipe.model_copy(update={"method": method})
    own = keys_for(recipe, method)
    if fixed := own.keys() & _FIXED:
        raise InputError(f"with_method cannot change {min(fixed)}. Give it outside the tables.")
    keys = recipe.stated("with_method")
    if method != recipe.method:
        keys |= {"method": method, "method_options": {}}
    return validated(keys | own, f"In with_method.{method}, " if own else "")


def named_methods(recipe: Recipe) -> list[str]:
    return [method for names in recipe.with_method or () for method in names.split()]
