"""Options that describe the layout of input files."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Overrides the automatic detection of a file's layout. Most files need no override."""

    columns: str | None = None
    """The columns of head, relation and tail, by name or 1-based index, as in drug,effect,illness or 1,3,2."""
    header: bool | None = None
    """Whether the first row is a header. Default: true if its column names are recognized."""
    relation: str | None = None
    """The relation of every fact, for the files that have no relation column."""
    truth_column: str | None = None
    """The column that says whether a row is true, as 1 or 0; or none, to read every row and file as true."""
    typed_ids: bool | None = None
    """Whether ids are unique only within their type column, and become type:id. Default: true if numbers collide."""
    name_column: str | None = None
    """The column that holds names, in an entity file."""
    type_column: str | None = None
    """The column that holds types, in an entity file; or none. Default: one named type, kind or category."""
    delimiter: str | None = None
    """The character between cells. Default: detected among tab, comma, semicolon and pipe."""
    sheet: str | None = None
    """The sheet to read from a workbook."""
    symmetric: tuple[str, ...] = ()
    """A relation for which (a, r, b) and (b, r, a) are the same fact. Can be repeated."""

    def __post_init__(self) -> None:
        relations = [self.symmetric] if isinstance(self.symmetric, str) else self.symmetric
        object.__setattr__(self, "symmetric", tuple(relations))


DEFAULT_LAYOUT = Layout()
