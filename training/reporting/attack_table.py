"""The page's table of attacks: a row for each that ran, with a line that says what it does."""

from typing import Any, NamedTuple

from gbn_keras.evaluation.report import AttackResult

_ATTACKS = {
    "ShrinkingPGD": "Follows the gradient",
    "PGD": "Follows the gradient in steps of one size",
    "APGD": "Follows the gradient toward any mistake, and tunes its own steps",
    "TargetedAPGD": "Follows the gradient, and tunes its own steps",
    "FAB": "Heads for the nearest border between classes",
    "FMN": "Looks for the smallest change that causes a mistake",
    "CarliniWagner": "Trades the size of the change against the mistake",
    "BrendelBethge": "Walks along the border between classes toward the image",
    "FGSM": "Takes a single step along the gradient",
    "MIFGSM": "Follows the gradient with momentum",
    "Square": "Tries random squares and keeps those that help, from the model's scores alone",
    "SPSA": "Estimates the gradient from the model's scores",
    "NAttack": "Learns which noise misleads the model, from its scores",
    "Boundary": "Walks toward the image, from the model's answers alone",
    "GaussianNoise": "Adds random noise",
    "GateEvasion": "Keeps the model's gates from noticing the attack",
    "GateFooling": "Drives the model's gates to each branch",
    "ForcedBranch": "Attacks each of the model's branches alone",
    "SmallestRadius": "Searches for each image's smallest misleading change, within any limit",
}
_STARTS = {"noise": "from random noise", "other-class": "from an image of another class"}
_GRADIENTS = {
    "softened-activations": "also through units that are switched off",
    "softened-gates": "through the model's gates",
    "straight-through": "ignoring the model's rounding",
    "skip-preprocessing": "ignoring the model's preprocessing",
    "surrogate": "guided by another model",
}


class AttackRow(NamedTuple):
    name: str
    line: str
    by_norm: dict[str, AttackResult]


def attack_rows(results: list[AttackResult]) -> list[AttackRow]:
    """In the order in which they ran. One that had no image left to attack gets no row."""
    names: list[str] = []
    by_name: dict[str, dict[str, AttackResult]] = {}
    for before, result in zip([None, *results], results, strict=False):
        if result.name not in names:
            follows = before is not None and before.norm == result.norm
            names.insert(names.index(before.name) + 1 if before and follows else 0, result.name)
        if result.attacked or result.added:
            by_name.setdefault(result.name, {})[result.norm] = result
    return [
        AttackRow(name, line_on([each.settings for each in own.values()]), own)
        for name in names
        if (own := by_name.get(name))
    ]


def line_on(settings_by_norm: list[list[dict[str, Any]]]) -> str:
    """It names only the settings that hold in every norm."""
    settings = [each for own in settings_by_norm for each in own]
    kinds = dict.fromkeys(each["attack"] for each in settings)
    if not kinds:
        return "Found by earlier work in the same record."
    if len(kinds) > 1:
        return f"Runs {', '.join(kinds)} in turn."
    shared = {k: v for k, v in settings[0].items() if all(each[k] == v for each in settings)}
    gradients = {_name_of(each.get("gradient")) for each in settings}
    steps, restarts = shared.get("steps"), shared.get("restarts", 1)
    ranks = shared.get("ranks") or range(shared.get("targets", 0))
    parts = [
        _ATTACKS[shared["attack"]],
        _STARTS.get(shared.get("start", "")),
        _GRADIENTS.get(gradients.pop()) if len(gradients) == 1 else None,
        f"aiming at up to {len(ranks)} {'unlikely' if min(ranks) else 'likely'} wrong classes"
        if ranks
        else None,
        f"in {steps:,} step{'s' if steps > 1 else ''}" if steps else None,
        f"in {shared['queries']:,} tries" if "queries" in shared else None,
        f"{restarts} times over" if restarts > 1 else None,
    ]
    return ", ".join(filter(None, parts)) + "."


def _name_of(gradient: Any) -> str:
    """That of a gradient's settings, or of the one that they average."""
    if isinstance(gradient, dict):
        return _name_of(gradient.get("gradient", gradient["name"]))
    return str(gradient)
