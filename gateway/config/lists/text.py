"""A list made of lines: free-form ones, JSON lines, and tables as spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass

from gateway.config.errors import ConfigError, Skipped, show_key
from gateway.config.lists.documents import Found, read_document
from gateway.config.lists.fields import Unusable, entry, read_scheme
from gateway.config.lists.joined import WORD, host_rank
from gateway.config.lists.json_values import read_json_line
from gateway.config.lists.lines import BLANKS, DELIMITERS, MAX_LINE, read_line
from gateway.config.lists.names import field_named, layout_of, pick, protocol_named
from gateway.config.lists.protocols import same_protocol
from gateway.config.lists.records import read_record
from gateway.config.lists.remarks import LABELS, is_remark

MAX_LINES = 2_000_000
# A quoted cell may hold line breaks, but an unclosed quote must not take in the rest of the list.
_MAX_ROW_LINES = 20

_NAMES_A_HOST = re.compile(
    "host|ip|addr|server|prox|ur[li]|point|gateway|domain|connection|http|socks", re.IGNORECASE
)
_HAS_ADDRESS = re.compile(r"[0-9]\.[0-9]|[:,;|\t]\s?[0-9]{2}")
_HEADING = re.compile(r"\[([\w ]{1,40}+)\]|[=*_ -]*+(\w[\w ]{0,40}+):?[=*_ -]*+")
_PROXYCHAINS = re.compile(r"^[ \t]*+\[ProxyList\]", re.IGNORECASE | re.MULTILINE)
# In proxychains.conf, the two words after the port are a login, whatever they look like.
_CHAINED = re.compile(r"\s*+(http|socks[45])\s++(\S++)\s++(\S++)\s++([^\s#]\S*+)\s++(\S++)(?:\s++#.*+)?\s*+")
_BARE = re.compile(r"([0-9]++(?:\.[0-9]++){3}):([0-9]++)")
_WIDE_GAP = re.compile("  ++")
_JSON_LINE = re.compile(r'\s*+(?:\{\s*+"|\[\s*+["{])')


def read_text(text: str, default: str) -> Iterator[Found]:
    if text.count("\n") > MAX_LINES:
        raise ConfigError(f"longer than the limit of {MAX_LINES:,} lines")
    lines = text.split("\n")
    table: _Table | None = None
    scheme = default
    # What stands above this section in proxychains.conf are settings, some of which hold addresses.
    section = _PROXYCHAINS.search(text) if "[" in text else None
    at = text.count("\n", 0, section.start()) if section else 0
    while at < len(lines):
        line = lines[at]
        number = at = at + 1
        try:
            if not line:
                continue
            if not table and (bare := _BARE.fullmatch(line)):  # The longest lists hold nothing else.
                yield entry(scheme, bare[1], bare[2])
            elif section and (chained := _CHAINED.fullmatch(line)):
                yield entry(read_scheme(chained[1]), *chained.group(2, 3, 4, 5))
            elif _JSON_LINE.match(line):
                if (value := read_json_line(line)) is None:
                    raise Unusable("not valid JSON")
                yield from read_document(value, scheme, number, listed=True)
            elif not (has_address := _HAS_ADDRESS.search(line)) and (header := _Table.from_header(line)):
                table = header
            elif not has_address and not table and (heading := _HEADING.fullmatch(line.strip(BLANKS))):
                protocol = protocol_named(heading[1] or heading[2])
                scheme = protocol if protocol and not same_protocol(default, protocol) else default
                yield from read_line(line, scheme)
            elif table and table.holds(line):
                cells, taken = _cells(lines, at - 1, table.delimiter)
                at += taken - 1
                yield from table.read_row(cells, scheme, number)
            else:
                yield from read_line(line, scheme)
        except Unusable as error:
            yield Skipped(number, str(error))


def is_header(line: str) -> bool:
    return not _HAS_ADDRESS.search(line) and _Table.from_header(line) is not None


@dataclass(frozen=True)
class _Table:
    delimiter: str
    names: tuple[str, ...]
    by_protocol: bool  # Each column is a list of its own.

    @classmethod
    def from_header(cls, line: str) -> _Table | None:
        if len(line) > MAX_LINE or not _NAMES_A_HOST.search(line):
            return None
        delimiter = max(DELIMITERS, key=line.count)
        delimiter = delimiter if delimiter in line else " "
        try:
            names = tuple(_cells([line.lstrip("#")], 0, delimiter)[0])
        except Unusable:
            return None
        if (
            delimiter == " "
            and len(spaced := _WIDE_GAP.split(line.strip("# "))) > 1
            and all(map(protocol_named, spaced))
        ):
            names = tuple(spaced)
        layout = layout_of(names)
        if len(names) < 2 or ("host" not in layout and len(layout.get("by_protocol", ())) < 2):
            return None
        has_protocols = len({protocol_named(name) for name in names} - {None}) > 1 and "host" not in layout
        if delimiter == " " and not (("port" in layout or has_protocols) and all(map(field_named, names))):
            return None  # It is a sentence.
        is_padded = "host" in layout and not all(names)
        if len(layout) < 2 and (is_padded or any(name.count(" ") > 1 for name in names)):
            return None  # It is a title.
        for name in names:
            if field_named(name) and not protocol_named(name) and names.count(name) > 1:
                raise ConfigError(f"the header has two columns named '{show_key(name)}'")
        return cls(delimiter, names, "host" not in layout)

    def holds(self, line: str) -> bool:
        """Whether the line is a row, rather than a comment or a line in another form."""
        if self.by_protocol and self.delimiter == " " and "://" in line:
            return False
        is_first_cell = self.by_protocol and _HAS_ADDRESS.search(line) is not None
        return (self.delimiter in line or is_first_cell) and not line.lstrip().startswith(("#", "//"))

    def read_row(self, cells: list[str], scheme: str, line: int) -> list[Found]:
        row = dict.fromkeys(self.names, "")
        row.update(zip(self.names, cells, strict=False))
        fields = pick(row)
        if not self.by_protocol and _is_filler(cells, fields):
            return []
        if any(cells[len(self.names) :]):
            raise Unusable(
                "more cells than the header has; put quotes around a cell that holds the delimiter"
            )
        if len(cells) < len(self.names) and "username" in fields and "password" not in fields:
            raise Unusable("the row ends before its password")
        if self.by_protocol:
            if self.delimiter == " " and len(cells) < len(self.names):
                raise Unusable("cannot tell which protocol's column is empty; put - in an empty cell")
            return list(self._read_columns(cells, row, scheme, line))
        found = read_record(row, fields, scheme)
        if found.username is None and "" in row:
            unnamed = [cell for name, cell in zip(self.names, cells, strict=False) if not name]
            if len([cell for cell in unnamed if not is_remark(cell)]) > 1:
                raise Unusable("columns with no name may hold a login; name them username and password")
        return [found]

    def _read_columns(
        self, cells: list[str], row: dict[str, str], default: str, line: int
    ) -> Iterator[Found]:
        shared = {name: cell for name, cell in row.items() if not protocol_named(name)}
        for column, (name, cell) in enumerate(zip(self.names, cells, strict=False), 1):
            if (protocol := protocol_named(name)) and ("." in cell or ":" in cell):
                record = shared | {"host": cell}
                try:
                    yield read_record(
                        record, pick(record), default if same_protocol(default, protocol) else protocol
                    )
                except Unusable as error:
                    yield Skipped(line, f"column {column}: {error}")


def _is_filler(cells: list[str], fields: dict[str, str]) -> bool:
    """Whether it is a blank row, a ruled line, a subtitle or a total."""
    host = fields.get("host", "")
    if fields.get("port", "").isdigit() and "." in host:
        return False
    if host_rank(host) > WORD or any(host_rank(cell) > WORD for cell in cells):
        return False
    if host.lower().rstrip(":") in LABELS or host.lower().startswith(("total", "--", ":-")):
        return True
    return not (_HAS_ADDRESS.search(host) or "password" in fields or fields.get("port", "").isdigit())


def _cells(lines: list[str], at: int, delimiter: str) -> tuple[list[str], int]:
    """The row that starts at this line, and how many lines it takes."""
    line = lines[at]
    if delimiter == " ":
        return line.split(), 1
    if '"' not in line:
        return [cell.strip(BLANKS) for cell in line.split(delimiter)], 1
    following = (f"{line.strip(' ')}\n" for line in lines[at : at + _MAX_ROW_LINES])
    rows = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(rows)
    except csv.Error:
        raise Unusable("a quote is not closed where its cell ends") from None
    # ="012345" is how an export keeps a spreadsheet from dropping the zero.
    return [
        cell[2:-1] if cell.startswith('="') and cell[-1] == '"' else cell for cell in cells
    ], rows.line_num
