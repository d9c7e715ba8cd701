"""Says `reasoning_effort` in the variables that chat templates have for it."""

import re
from typing import Any, get_args

from ...stages.requests.config import ReasoningEffort
from .rules import TemplateRules

_LEVELS = get_args(ReasoningEffort)  # They ascend.
_USUAL_LEVELS = ("low", "medium", "high")  # gpt-oss knows these, though its template names only one.


def effort_variables(effort: ReasoningEffort | None, template: str, rules: TemplateRules) -> dict[str, Any]:
    """A variable that the template does not read has no effect."""
    if effort is None:
        return {}
    thinks = effort != "none"
    variables: dict[str, Any] = {"enable_thinking": thinks, "thinking": thinks}
    if not thinks:
        variables["thinking_budget"] = 0
    if "reasoning_effort" in template:
        named = re.findall("[\"']([a-z]+)[\"']", template)
        offered = (level for level in _LEVELS if level in _USUAL_LEVELS or level in named)

        def distance(level: str) -> tuple[bool, int]:
            return thinks and level == "none", abs(_LEVELS.index(level) - _LEVELS.index(effort))

        nearest = (level for level in sorted(offered, key=distance) if rules.takes(reasoning_effort=level))
        variables["reasoning_effort"] = next(nearest, effort)
    return variables
