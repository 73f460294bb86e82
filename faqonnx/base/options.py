"""Groups of options that several public functions take as keyword arguments, and pass on whole."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, Self, TypeVar

from faqonnx.base.errors import InputError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


@dataclass(frozen=True)
class Options:
    """A group of options. Each field is one keyword argument of the public functions that take the group."""

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """Pick this group's options out of a function's keyword arguments. None stands for the default."""
        return cls(**{each.name: keywords[each.name] for each in fields(cls) if keywords.get(each.name) is not None})

    @property
    def given(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}


def require_unused(*groups: Options, because: str, only: Collection[str] | None = None) -> None:
    """Refuse options that would have no effect: any that was given of these groups, or with `only` of those names."""
    for group in groups:
        for name in group.given:
            if only is None or name in only:
                raise InputError(f"--{name.replace('_', '-')} has no effect, because {because}. Leave it out.")


def public(*groups: type[Options]) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Mark a public function that takes its own parameters and these groups.

    Any other keyword is an InputError. None stands for a parameter's default, if it has one.
    """

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = inspect.signature(function)
        parameters = signature.parameters.values()
        known = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
        known += [each.name for group in groups for each in fields(group)]

        @wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
            for name in keywords:
                if name not in known:
                    near = get_close_matches(name, known, 1)
                    remedy = f"Did you mean {near[0]}?" if near else f"Its options are {', '.join(known)}."
                    raise InputError(f"{function.__name__}() has no option {name}. {remedy}")
            call = signature.bind(*arguments, **keywords)
            for each in parameters:
                if each.default is not each.empty and call.arguments.get(each.name) is None:
                    call.arguments[each.name] = each.default
            return function(*call.args, **call.kwargs)

        return checked

    return decorate
