"""How a setting is declared: as one field of a dataclass.

The field holds the setting's name, type and default, and `setting(...)` adds whatever else is not as usual:

    log_every: Length | None = setting(default=50, key="log.every", check=..., on_resume=NEUTRAL)

From that, `framework.config` derives the base config, the keys that it accepts, how it builds `Runner`'s arguments,
and what a resumed run may change. A field without `setting(...)` is a plain value under its own name.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, field
from enum import Enum, auto
from typing import Any, TypeVar, dataclass_transform

Check = Callable[[str, Any], object]  # is given the config key and the value, and raises ConfigError
_Class = TypeVar("_Class")


class Build(Enum):
    """How a node of the config becomes the setting's value."""

    VALUE = auto()  # as it is written, if that fits the field's type
    OBJECT = auto()  # by calling its `_target_`; null leaves the default
    FUNCTION = auto()  # the same, but a function that lacks arguments is left to be called later; null is None
    DEFERRED = auto()  # as a function that makes the object, which the run calls under its seed
    NAMED_OBJECTS = auto()  # as a mapping of names to objects, without the entries that are null
    FIELDS = auto()  # as the arguments of the dataclass that is the field's `default_factory`
    # Each of the rest serves the one setting that it is named for.
    OPTIMIZER = auto()
    PARAMETER_GROUPS = auto()
    SCHEDULER = auto()
    STAGES = auto()


class OnResume(Enum):
    """What it means if a run is continued with another value of a setting."""

    REFUSED = auto()  # The setting makes the run what it is, so it cannot change once there is a checkpoint.
    MATERIAL = auto()  # The change is applied, and bears on the result.
    NEUTRAL = auto()  # The change is applied. It alters how work is divided or watched, and at most the rounding.


REFUSED = OnResume.REFUSED
NEUTRAL = OnResume.NEUTRAL


@dataclass(frozen=True)
class Declaration:
    """All that is known about one setting. Each attribute after `field` is an argument of `setting`."""

    field: Field[Any]
    key: str  # the dotted key in the config; by default the field's name
    build: Build = Build.VALUE
    check: Check | None = None  # refuses a bad value, whether that comes from Python or from a config
    on_resume: OnResume = OnResume.MATERIAL
    # The keys inside the setting for which `on_resume` differs. A `*` matches any name.
    subkeys: Mapping[str, OnResume] = dataclasses.field(default_factory=dict)
    config_group: bool = False  # whether an option in conf/ gives the config's default, and not the base config
    stored: bool = True  # False for a key that belongs to one command, and is left out of a run's config.yaml
    in_config: bool = True  # False for an argument that no key of the config sets

    @property
    def name(self) -> str:
        """The name of the field, and so of the argument in Python."""
        return self.field.name

    @property
    def path(self) -> tuple[str, ...]:
        """The parts of the dotted key."""
        return tuple(self.key.split("."))

    @property
    def required(self) -> bool:
        """Whether the setting has no default."""
        return self.field.default is MISSING and self.field.default_factory is MISSING

    def default(self) -> Any:
        """Make the default value. For an object, this may import torch."""
        return self.field.default if self.field.default_factory is MISSING else self.field.default_factory()


def setting(*, default: Any = MISSING, default_factory: Any = MISSING, **details: Any) -> Any:
    """Declare a field of a `settings_class`. The default holds in Python and in the config; see `Declaration`."""
    return field(default=default, default_factory=default_factory, metadata=details)


@dataclass_transform(field_specifiers=(setting,))
def settings_class(cls: type[_Class]) -> type[_Class]:
    """Make a dataclass, and tell type checkers that `setting` declares its fields."""
    return dataclass(cls)


def declarations(cls: Any) -> list[Declaration]:
    """The settings of a `settings_class` that have a key in the config, in the order of its fields."""
    found = (Declaration(each, **{"key": each.name, **each.metadata}) for each in dataclasses.fields(cls))
    return [declared for declared in found if declared.in_config]


def check_fields(settings: object, prefix: str = "") -> None:
    """Run the declared checks on an instance of a `settings_class`. `prefix` is put before each key in a message."""
    for declared in declarations(settings):
        if declared.check:
            declared.check(prefix + declared.key, getattr(settings, declared.name))


def optional(check: Check) -> Check:
    """The same check for a setting that may also be None."""
    return lambda key, value: value is None or check(key, value)
