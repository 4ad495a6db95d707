"""Named values for users' functions, which read them as `args.mass` or as `args["mass"]`."""

import keyword
from collections import namedtuple
from functools import cache
from typing import Any

from numba import types
from numba.core.typing.templates import AbstractTemplate, infer
from numba.extending import lower_builtin

CLASS_NAME = "NamedValues"


def is_field_name(name: object) -> bool:
    return (
        isinstance(name, str)
        and name.isidentifier()
        and name[0] != "_"
        and not keyword.iskeyword(name)
    )


@cache
def get_record_class(names: tuple[str, ...]) -> Any:
    return namedtuple(CLASS_NAME, names)


@infer
class _StaticGetItemTemplate(AbstractTemplate):
    key = "static_getitem"

    def generic(self, arguments: Any, _: Any) -> Any:
        record, name = arguments
        if (
            isinstance(record, types.BaseNamedTuple)
            and record.instance_class.__name__ == CLASS_NAME
            and name in record.fields
        ):
            return record.types[record.fields.index(name)](record, name)


@lower_builtin("static_getitem", types.BaseNamedTuple, types.StringLiteral)
def _lower_static_getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.extract_value(values[0], signature.args[0].fields.index(values[1]))
    context.nrt.incref(builder, signature.return_type, value)
    return value
