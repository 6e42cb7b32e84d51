"""Properties that are worked out once."""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    lazy_property = functools.cached_property
else:

    class lazy_property(functools.cached_property):  # noqa: N801
        """Without the lock that Python 3.11 takes: a fork while another thread held it would hang the child."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
