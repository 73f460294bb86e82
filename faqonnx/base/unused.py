"""Refusing options that would have no effect. Whoever gave one expects something that will not happen."""

from collections.abc import Collection
from dataclasses import fields

from faqonnx.base.errors import InputError
from faqonnx.base.options import Options


def require_unused(*groups: Options, because: str, only: Collection[str] | None = None) -> None:
    """Raise InputError if any option of these groups was given, or with `only` any of those names."""
    for group in groups:
        for each in fields(group):
            if (only is None or each.name in only) and getattr(group, each.name) != each.default:
                raise InputError(f"--{each.name.replace('_', '-')} has no effect, because {because}. Leave it out.")
