"""How a function becomes a command: option groups are expanded, and repeated options are refused."""

import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from feint.errors import InputError

Handler = Callable[..., None]


class StrictCommand(TyperCommand):
    """Refuses a repeated single-valued option, of which the parser would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                raise InputError(f"{parameter.opts[0]} was given {count} times; pass it once.")
        return super().parse_args(ctx, args)


def register_command(app: typer.Typer) -> Callable[[Handler], Handler]:
    """Return a decorator that adds a function to `app` as a command.

    A parameter annotated with a dataclass is an option group: each field becomes an option, and the
    function receives one instance.
    """

    def register(handler: Handler) -> Handler:
        declared = inspect.signature(handler).parameters.values()
        groups: dict[str, Any] = {
            parameter.name: parameter.annotation
            for parameter in declared
            if dataclasses.is_dataclass(parameter.annotation)
        }
        parameters = [parameter for parameter in declared if parameter.name not in groups]
        for group in groups.values():
            parameters += inspect.signature(group).parameters.values()
        parameters.sort(key=lambda parameter: parameter.default is not parameter.empty)  # required first

        @functools.wraps(handler)
        def run_command(**values: Any) -> None:
            for name, group in groups.items():
                field_names = [field.name for field in dataclasses.fields(group)]
                values[name] = group(**{field_name: values.pop(field_name) for field_name in field_names})
            handler(**values)

        keyword_parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
        vars(run_command)["__signature__"] = inspect.Signature(keyword_parameters)
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(cls=StrictCommand)(run_command)
        return handler

    return register
