"""Options shared by several commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from kgrl.layout import Layout

OutputPath = Annotated[Path, Parameter(name=["--out", "-o"])]
OptionalOutputPath = Annotated[Path | None, Parameter(name=["--out", "-o"])]
RepeatedOption = Annotated[tuple[str, ...], Parameter(consume_multiple=False, show_default=False)]
ExcludeOption = Annotated[
    RepeatedOption, Parameter(help="A relation or an entity that no path may use. Can be repeated.")
]
ViaOption = Annotated[
    RepeatedOption, Parameter(help="Show only paths whose inner entities have this type. Can be repeated.")
]
MaxDegreeOption = Annotated[
    int | None, Parameter(help="Show only paths whose inner entities are in at most this many facts.")
]
ReadOptionsParameter = Annotated[
    Layout,
    Parameter(
        name="*", negative_bool="no-", negative=None, negative_iterable=(), group=Group("Reading files", sort_key=1)
    ),
]
